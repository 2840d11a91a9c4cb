"""The ways to get pcoord that build it again."""

import shutil
import unittest

from consuming import ROOT, ConsumerCase, run


class FromSource(ConsumerCase):
    def check_subproject(self, *settings):
        # Both tests share the compiled dependencies, in the profile that builds fastest.
        settings += ("-DPCOORD_CARGO_PROFILE=dev",)
        self.check_consumer(*settings, f"-DPCOORD_CARGO_TARGET_DIR={ROOT}/build/consumer-cargo")
        prefix = self.scratch / "prefix"
        run("cmake", "--install", self.build, "--prefix", prefix)
        self.assertEqual([path.name for path in prefix.rglob("*")], ["bin", "with_static"])

    def copy_of_checkout(self):
        copy = self.scratch / "pcoord"
        for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
        return copy

    def test_fetch_content(self):
        origin = self.copy_of_checkout()
        git = "git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost"
        run(*git, "init", "--initial-branch=main")
        run(*git, "add", "--all")
        run(*git, "commit", "--message=All")
        self.check_subproject(f"-DGIT_URL={origin.as_uri()}")

    def test_add_subdirectory_with_no_optional_features(self):
        checkout = self.copy_of_checkout()
        self.check_subproject(
            f"-DCHECKOUT={checkout}", "-DPCOORD_CARGO_FLAGS=--no-default-features"
        )


if __name__ == "__main__":
    unittest.main()
