"""The ways to get pcoord that build it again."""

import unittest

from consuming import ROOT, ConsumerCase, commit_all, copy_checkout, run


class FromSource(ConsumerCase):
    def check_subproject(self, *settings):
        # Both tests share the compiled dependencies, and build as little as they can.
        settings += ("-DPCOORD_CARGO_PROFILE=dev", "-DPCOORD_CARGO_FLAGS=--no-default-features")
        self.check_consumer(*settings, f"-DPCOORD_CARGO_TARGET_DIR={ROOT}/build/consumer-cargo")
        prefix = self.scratch / "prefix"
        run("cmake", "--install", self.build, "--prefix", prefix)
        self.assertEqual([path.name for path in prefix.rglob("*")], ["bin", "with_static"])

    def test_fetch_content(self):
        origin = copy_checkout(self.scratch / "pcoord")
        commit_all(origin)
        self.check_subproject(f"-DGIT_URL={origin.as_uri()}")

    def test_add_subdirectory(self):
        checkout = copy_checkout(self.scratch / "pcoord")
        self.check_subproject(f"-DCHECKOUT={checkout}")


if __name__ == "__main__":
    unittest.main()
