"""Without new options, a loader gives what the first release's gave."""

import subprocess
import tempfile
import unittest
from pathlib import Path

from first_release import RELEASED_BUILD
from libpcoord import BUILD

HERE = Path(__file__).resolve().parent


def order_on(build):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "libpcoord.so.0").symlink_to(build / "lib/libpcoord.so")
        flags = ["-Wall", "-Wextra", "-Werror", f"-I{HERE.parents[2]}/include"]
        link = ["libpcoord.so.0", f"-Wl,-rpath,{folder}"]
        subprocess.run(["cc", *flags, HERE / "order.c", *link], cwd=folder, check=True)
        return subprocess.check_output([f"{folder}/a.out"], text=True, timeout=120).splitlines()


class ReleasedOrder(unittest.TestCase):
    def test_samples_seeds_and_replacements_are_the_same(self):
        released = order_on(RELEASED_BUILD)
        self.assertGreater(len(released), 10000)
        for then, now in zip(released, order_on(BUILD), strict=True):
            self.assertEqual(now, then)
