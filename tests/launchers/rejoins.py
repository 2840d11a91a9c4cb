"""Votes, rejoins and checkpoints under another launcher. Each suite says how to start 3 ranks."""

import re
import tempfile


def said_by(rank, output):
    return re.findall(
        rf"rank {rank}: (verdict.*|generation.*|restored.*|PCOORD_\w+)$", output, re.MULTILINE
    )


def output_of(commands):
    commands = commands if isinstance(commands, list) else [commands]
    return "".join(command.succeeds() for command in commands)


def check_votes_and_rejoins(case, start):
    steps = """join vote=1 0:vote=2 1:vote=2 2:veto vote=2 bus vote=3
        0:rejoin=2 1:rejoin=3 2:rejoin=3 report bus vote=4
        2:rejoin=4 0:vote=5 1:vote=5 0:rejoin=-1 1:rejoin=4 1:stop vote=5"""
    output = output_of(start(*steps.split()))
    for rank in range(3):
        expected = [
            *(f"verdict {verdict}" for verdict in (1, 0, 1, 1)),
            "generation +1 at step 3 from 1, 1 stale",
            "verdict 1",
            # Rank 2 has revoked the generation.
            *["verdict 2"] * (rank != 2),
            "generation +1 at step 4 from 1, 1 stale",
            "verdict 5",
        ]
        case.assertEqual(said_by(rank, output), expected, output)
    case.assertEqual(output.count('"keys_found": 0'), 3, output)


def check_rejoin_after_a_loss(case, start):
    # The launcher sees a success, and so leaves the others running.
    output = output_of(start("join", "vote=1", "2:quit", "vote=2", "try-rejoin=1"))
    for rank in range(2):
        expected = ["verdict 1", "verdict 2", "PCOORD_ERR_UNSUPPORTED"]
        case.assertEqual(said_by(rank, output), expected, output)
    case.assertRegex(output, "rank 2 .*was lost.*pcoord run --restart rejoin")


def check_rejoin_after_the_end(case, start):
    output = output_of(
        start("join", "vote=1", "0:vote=2", "0:try-rejoin=1", "1:vote=2", "1:try-rejoin=1")
    )
    for rank in range(2):
        case.assertEqual(said_by(rank, output), ["verdict 1", "verdict 2", "PCOORD_DONE"], output)


def check_checkpoints(case, start):
    with tempfile.TemporaryDirectory() as directory:
        output = "".join(output_of(start("join", *[f"save={directory}"] * 2)) for _ in range(2))
    expected = "1 from memory", "2 from disk", "3 from memory"
    for rank in range(3):
        case.assertEqual(said_by(rank, output), [f"restored 012 of step {it}" for it in expected])


def check_all(case, start):
    rejoins = check_votes_and_rejoins, check_rejoin_after_a_loss, check_rejoin_after_the_end
    for check in *rejoins, check_checkpoints:
        with case.subTest(check.__name__):
            check(case, start)
