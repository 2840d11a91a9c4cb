"""The record's checks catch what they are meant to."""

import tempfile
import unittest
from pathlib import Path

from record import Record

# Two ranks make a step. Then b is lost, and a makes another alone.
GOOD = """a start host0 10; b start host1 10; a enter 0 0 2 0 -1; b enter 0 1 2 0 -1
    a vote 1; b vote 1; a apply 1 4600; b apply 1 4600
    a rejoin; a enter 1 0 1 1 0; a vote 2; a apply 2 SECOND; a finish 2 SECOND"""
SECOND = (4600 * 6364136223846793005 + 4900 + 1) % 2**64

FLAWS = [
    ("b enter 0 1 2", "b enter 0 0 2", "two processes have one rank"),
    ("b enter 0 1 2", "b enter 0 1 3", "members disagree"),
    ("a rejoin", "a enter 0 0 2 0 0", "a generation repeats"),
    ("a enter 1 0 1 1 0", "a enter 1 0 1 1 1", "the previous rank is wrong"),
    ("a enter 1 0 1 1", "a enter 1 0 1 0", "applied a step that the job has not"),
    ("a enter 1 0 1 1", "a enter 1 0 1 2", "ended at step 1"),
    ("b vote 1; ", "", "not every member voted"),
    ("b apply 1 4600", "b apply 1 4601", "the weights are wrong"),
    ("a apply 2", "a apply 3", "a step is missing"),
    ("a apply 2", "a apply 1", "a step is done twice"),
    ("a rejoin", "a enter 1 0 1 1 0; b apply 2 0; b apply 3 0", "an old generation goes on"),
    ("a finish 2 SECOND", "a finish 1 4600", "another state"),
]


def read(text):
    with tempfile.TemporaryDirectory() as folder:
        record = Record(Path(folder) / "record")
        record.path.write_text(text.replace("SECOND", str(SECOND)).replace(";", "\n"))
        record.read_on()
    return record


class Checks(unittest.TestCase):
    def test_a_good_history_passes(self):
        self.assertEqual(read(GOOD).committed_in[1:], [0, 1])

    def test_a_vote_without_a_commit_is_a_step_given_up(self):
        self.assertEqual(read(GOOD).steps_given_up(since=0), [])
        self.assertEqual(read(GOOD.replace("a rejoin", "a vote 2")).steps_given_up(since=0), [2])

    def test_a_step_that_only_lost_ranks_applied_is_done_again(self):
        start = GOOD.split("a apply")[0]
        self.assertEqual(read(f"{start} b apply 1 4600; a enter 1 0 1 0 0").steps_done_again, 1)

    def test_each_flaw_is_named(self):
        for good, bad, complaint in FLAWS:
            with self.subTest(complaint), self.assertRaisesRegex(AssertionError, complaint):
                read(GOOD.replace(good, bad))
