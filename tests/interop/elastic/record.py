"""Reads what the ranks of trainer.c have written, and checks each line against those before it.

Some rank with the whole state outlives every fault. So a step may be done again only if its verdict
was lost with the coordinator, and all who applied it have been left out.
"""

import bisect
import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

SAMPLES_IN_A_STEP = 24


def build_trainer(folder):
    source, build = Path(__file__).with_name("trainer.c"), os.environ["PCOORD_BUILD"]
    subprocess.run(
        ["cc", "-Wall", "-Wextra", "-Werror", source, "-o", folder / "trainer", "-lpcoord"]
        + [f"-I{source.parents[3]}/include", f"-L{build}/lib", f"-Wl,-rpath,{build}/lib"],
        check=True,
    )
    return folder / "trainer"


@dataclass(eq=False)
class Generation:
    number: int
    world_size: int
    step: int
    members: dict = field(default_factory=dict, repr=False)
    voters: dict = field(default_factory=lambda: defaultdict(set), repr=False)
    is_rejoining: bool = False
    # Once a later one has begun.
    last_step: int | None = None


@dataclass(eq=False)
class Rank:
    """One process, through all its generations."""

    host: str
    pid: int
    generation: Generation | None = None
    number: int = -1
    step: int = 0
    ending: str | None = None
    has_stray_step: bool = False


class Record:
    def __init__(self, path):
        path.touch()
        self.path, self.bytes_read = path, 0
        self.ranks, self.generations, self.errors = {}, {}, {}
        self.latest = Generation(-1, 0, 0)
        # By step: the generation that committed it, and the weights after it.
        self.committed_in, self.weights = [-1], [0]
        self.steps_done_again = 0

    @property
    def step(self):
        return len(self.weights) - 1

    def read_on(self):
        with self.path.open("rb") as file:
            file.seek(self.bytes_read)
            for line in file:
                self.bytes_read += len(line)
                self.add(line.decode())

    def add(self, line):
        writer, event, *words = line.split()
        if event == "start":
            self.ranks[writer] = Rank(words[0], int(words[1]))
        elif event == "error":
            self.errors[self.ranks[writer]] = " ".join(words)
        else:
            try:
                getattr(self, event)(self.ranks[writer], *map(int, words))
            except AssertionError as error:
                raise AssertionError(f"{error}: {line.strip()}, by {self.ranks[writer]}") from None

    def enter(self, rank, number, place, world_size, step, previous_place):
        generation = self.generations.setdefault(number, Generation(number, world_size, step))
        assert (generation.world_size, generation.step) == (world_size, step), "members disagree"
        assert generation.members.setdefault(place, rank) is rank, "two processes have one rank"
        assert place < world_size, "a rank is outside the world"
        assert not rank.generation or rank.generation.number < number, "a generation repeats"
        assert previous_place == rank.number, "the previous rank is wrong"
        if number > self.latest.number:
            self.begin(generation)
        last_before = bisect.bisect_left(self.committed_in, number) - 1
        assert step == last_before, f"the generations before it ended at step {last_before}"
        assert not rank.has_stray_step, "it has applied a step that the job has not"
        rank.generation, rank.number = generation, place

    def begin(self, generation):
        if generation.step == self.step - 1 and self.committed_in[-1] == self.latest.number:
            for rank in self.latest.members.values():
                rank.has_stray_step |= rank.step == self.step
            del self.committed_in[-1], self.weights[-1]
            self.steps_done_again += 1
        self.latest.last_step, self.latest = generation.step, generation

    def vote(self, rank, step):
        rank.generation.voters[step].add(rank)

    def apply(self, rank, step, weights):
        generation = rank.generation
        if generation.last_step is not None and step > generation.last_step:
            assert step == generation.last_step + 1, "an old generation goes on"
            rank.has_stray_step = True
            return
        assert step <= self.step + 1, "a step is missing"
        if step > self.step:
            voters = generation.voters.pop(step, ())
            assert len(voters) == generation.world_size, "not every member voted"
            total = sum((sample + step - 1) * (sample + 1) for sample in range(SAMPLES_IN_A_STEP))
            expected = self.weights[-1] * 6364136223846793005 + total + generation.number
            self.weights.append(expected % 2**64)
            self.committed_in.append(generation.number)
        assert self.committed_in[step] == generation.number, "a step is done twice"
        assert self.weights[step] == weights, "the weights are wrong"
        rank.step = step

    def rejoin(self, rank):
        rank.generation.is_rejoining = True

    def leave(self, rank, step, weights):
        assert rank.has_stray_step or self.weights[step] == weights, "the weights are wrong"
        rank.ending = "left"

    def finish(self, rank, step, weights):
        assert (step, weights) == (self.step, self.weights[-1]), "it ends with another state"
        rank.ending = "finished"

    def steps_given_up(self, since):
        """Those with a vote but no commit, in the generations that have ended from this one on."""
        ended = (it for it in self.generations.values() if since <= it.number < self.latest.number)
        return [step for generation in ended for step in generation.voters]

    def training(self, after_step):
        """The latest generation's members, once each has applied a step after this one in it."""
        generation = self.latest
        least = max(after_step, generation.step)
        members = [rank for rank in generation.members.values() if rank.step > least]
        return members if len(members) == generation.world_size else []
