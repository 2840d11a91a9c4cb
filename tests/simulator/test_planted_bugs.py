"""Keeps `make simulate`'s planted bugs in step with the code, since CI does not build them."""

import unittest

from planted_bugs import BUGS, MACHINES, ROOT


class PlantedBugs(unittest.TestCase):
    def test_each_planted_bug_has_exactly_one_place(self):
        for bug, (name, code, _, _) in BUGS.items():
            self.assertEqual((ROOT / MACHINES / name).read_text().count(code), 1, bug)


if __name__ == "__main__":
    unittest.main()
