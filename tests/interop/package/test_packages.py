"""The ways to get pcoord that need other systems' tools."""

import os
import re
import shlex
import unittest

from consuming import ROOT, VERSION, ConsumerCase, needed, run

PACKAGES = ROOT / "build/package"


class FromPackage(ConsumerCase):
    def unpack_tarball(self):
        (tarball,) = PACKAGES.glob(f"pcoord-{VERSION}-*.tar.gz")
        run("tar", "-xf", tarball, "-C", self.scratch)
        return self.scratch / tarball.name.removesuffix(".tar.gz")

    def test_tarball(self):
        self.check_consumer(f"-DCMAKE_PREFIX_PATH={self.unpack_tarball()}")
        self.assertNotIn("PCOORD_CARGO", (self.build / "CMakeCache.txt").read_text())

    def test_deb(self):
        (deb,) = PACKAGES.glob(f"pcoord_{VERSION}_*.deb")
        self.assertTrue(
            re.match(r"libc6 \(>= 2\.\d+\)", run("dpkg-deb", "--field", deb, "Depends"))
        )
        self.assertIn("Inst pcoord", run("apt-get", "install", "--simulate", deb))
        run("dpkg-deb", "--extract", deb, self.scratch / "root")
        self.check_consumer(f"-DCMAKE_PREFIX_PATH={self.scratch}/root/usr")

    def test_pkg_config(self):
        prefix = self.unpack_tarball()
        (folder,) = prefix.glob("lib*/pkgconfig")
        environment = {**os.environ, "PKG_CONFIG_PATH": str(folder)}

        def pkg_config(*flags):
            return shlex.split(run("pkg-config", *flags, "pcoord", env=environment))

        self.assertEqual(pkg_config("--modversion"), [VERSION])
        shared = [*pkg_config("--cflags", "--libs"), f"-Wl,-rpath,{folder.parent}"]
        static = pkg_config("--static", "--cflags", "--libs")
        static[static.index("-lpcoord")] = "-l:libpcoord.a"
        for flags in shared, static:
            program = self.scratch / "program"
            run("cc", self.source / "main.c", "-o", program, *flags)
            self.assertEqual("libpcoord.so.0" in needed(program), flags is shared)
            output = run(prefix / "bin/pcoord", "run", "-n", 4, "--", program, 4)
            self.assertEqual(output.count(" is done"), 4, output)


if __name__ == "__main__":
    unittest.main()
