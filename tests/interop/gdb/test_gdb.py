"""gdb as rank 0, at a terminal."""

import unittest

from launching import ACTOR
from terminal import CTRL_C, TerminalTest, await_state


class Gdb(TerminalTest):
    def test_gdb_works_on_rank_zero_and_has_ctrl_c(self):
        self.run_job(f"gdb -q -nx --args {ACTOR} pid hang")
        self.expect(r"\(gdb\) ")
        self.type("run\n")
        (program,) = self.pids(1)
        await_state([program], lambda now: now == "S")
        self.type(CTRL_C)
        self.expect(r"(?s)SIGINT.*\(gdb\) ")
        self.type("backtrace\n")
        self.expect(r"(?s)hang_for_ever.*\(gdb\) ")
        self.type("quit\n")
        self.expect(r"\(y or n\)")
        self.type("y\n")
        self.check_status(0)


if __name__ == "__main__":
    unittest.main()
