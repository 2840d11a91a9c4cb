"""The launcher as `docker run -it` starts it: pid 1 and group 1, with a terminal and no shell."""

import os
import subprocess
import unittest

from launching import ENVIRONMENT, PATIENCE, PCOORD
from terminal import CTRL_C, CTRL_Z, TerminalTest


class FirstProcess(TerminalTest):
    def start(self):
        self.terminal, other_end = os.openpty()
        self.addCleanup(os.close, self.terminal)
        as_root = [] if os.getuid() == 0 else ["--map-root-user"]
        container = ["unshare", *as_root, "--pid", "--kill-child", "--mount-proc", "setsid", "-c"]
        self.job = subprocess.Popen(
            [*container, PCOORD, "run", "tr", "a", "b"],
            env=ENVIRONMENT,
            **dict.fromkeys(["stdin", "stdout", "stderr"], other_end),
        )
        os.close(other_end)
        self.addCleanup(self.job.wait)
        self.addCleanup(self.job.kill)

    def test_the_job_goes_on_after_ctrl_z_and_ctrl_c_stops_it(self):
        self.type("aaa\n")
        self.expect("bbb")
        self.type(CTRL_Z)
        self.expect(r"\^Z")
        self.type("aaaa\n")
        self.expect("bbbb")
        self.type(CTRL_C)
        self.expect("the job was stopped by SIGINT")
        self.assertEqual(self.job.wait(PATIENCE), 130)


if __name__ == "__main__":
    unittest.main()
