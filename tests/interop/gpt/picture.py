"""Draws the loss and the world size of two runs over time."""

from itertools import pairwise
from statistics import mean

LEFT, RIGHT, WIDTH, HEIGHT = 52, 850, 900, 470
CHAOS, CALM = "#d0603a", "#3b7dbf"
# No step for this many seconds is drawn as no ranks.
PAUSE = 0.5


def text(x, y, words, more=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{words}</text>'


def curve(points, colour, width=1.5):
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def y_of_loss(loss):
    return 310 - (loss - 1.5) * 48


def y_of_ranks(count):
    return 430 - count * 11


def losses(lines):
    """Means of ten steps."""
    for at in range(0, len(lines), 10):
        yield lines[at].ended, y_of_loss(mean(line.loss for line in lines[at : at + 10]))


def world_sizes(lines):
    yield lines[0].ended, y_of_ranks(lines[0].world_size)
    for before, line in pairwise(lines):
        is_paused = line.ended - before.ended > PAUSE
        if is_paused or line.world_size != before.world_size or line is lines[-1]:
            between = y_of_ranks(0 if is_paused else before.world_size)
            yield from ((before.ended, y_of_ranks(before.world_size)), (before.ended, between))
            yield from ((line.ended, between), (line.ended, y_of_ranks(line.world_size)))


def draw(chaos, calm, events):
    chaos, calm = ([line for line in run if line.rank == 0] for run in (chaos, calm))
    seconds = max(run[-1].ended - run[0].began for run in (chaos, calm))

    def across(time):
        return LEFT + (RIGHT - LEFT) * time / seconds

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(4, 112, "loss"),
        text(4, 330, "ranks at work"),
        text((LEFT + RIGHT) / 2, 464, "seconds", 'text-anchor="middle"'),
    ]
    levels = [(n, y_of_loss(n)) for n in (2, 3, 4, 5)] + [(n, y_of_ranks(n)) for n in (0, 4, 6, 8)]
    for level, y in levels:
        parts += [curve([(LEFT, y), (RIGHT, y)], "#eee"), text(LEFT - 16, y + 4, level)]
    for second in range(0, int(seconds) + 1, 20):
        parts.append(text(across(second), 447, second, 'text-anchor="middle"'))
    for time, name in events:
        x = across(time - chaos[0].began)
        parts.append(curve([(x, 106), (x, 430)], "#ccc", 1))
        parts.append(text(x, 102, name, f'transform="rotate(-50 {x:.0f} 102)"'))
    for run, colour, width in (calm, CALM, 3), (chaos, CHAOS, 1.5):
        for points in losses(run), world_sizes(run):
            parts.append(curve([(across(t - run[0].began), y) for t, y in points], colour, width))
    parts.append('<rect x="560" y="126" width="290" height="46" fill="white"/>')
    for y, run, colour, name in (144, calm, CALM, "no"), (162, chaos, CHAOS, len(events)):
        words = f"{name} faults: step {run[-1].step} has the loss {run[-1].loss:.6f}"
        parts.append(text(568, y, words, f'fill="{colour}"'))
    return "\n".join([*parts, "</svg>\n"])
