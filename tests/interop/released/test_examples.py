"""The first release's examples, on today's library and under today's launcher."""

import re
import subprocess

from building import built
from first_release import RELEASED_LIBRARY, ROOT
from jobs import BUILD, PCOORD, TRAIN, JobCase

# Each also checks its own results, and exits with 1 if they are wrong.
PRINTS = {
    "bus_departure.c": "emitted all 2000 batches",
    "bus_exchange.c": "greeting from rank 1: hello",
    "bus_failure.c": "the loss is NaN at step 3",
    "bus_restart.c": "with 1 restart allowed: finished",
    "channel.c": "step 9: position 0.195312",
    "group.c": "attempt 1: the ranks add up to 3",
    "job.c": "rank 0 of 1 (local rank 0, launcher none)",
    "loader.c": "replaced sample 13: this record is damaged",
    "pool.c": "78498 primes below a million",
    "process.c": "12 squared is 144",
    "store.c": "4 ranks met at",
}


class Case(JobCase):
    def launch(self, ranks, *words, **variables):
        return self.start(PCOORD, "run", "-n", ranks, "--no-labels", "--", *words, **variables)


class Examples:
    def built(self, source):
        return built(source, self.way)

    def test_they_have_todays_library(self):
        loaded = re.findall(
            r"libpcoord\S* => (\S+)", self.start("ldd", self.built("job.c")).succeeds()
        )
        self.assertEqual(loaded, [] if self.way == "static" else [f"{BUILD}/lib/libpcoord.so.0"])

    def test_those_that_need_no_launcher(self):
        for source, line in PRINTS.items():
            with self.subTest(source):
                self.assertIn(line, self.start(self.built(source)).succeeds())

    def test_job(self):
        output = self.launch(4, self.built("job.c")).succeeds()
        ids = re.findall(r"of 4 \(local rank \d, launcher pcoord\) has id (\w+)", output)
        self.assertEqual((len(ids), len(set(ids))), (4, 1), output)

    def test_unique_id(self):
        lines = self.launch(4, self.built("unique_id.c")).succeeds().splitlines()
        shared = sorted((line.partition(":")[0], lines.count(line)) for line in set(lines))
        self.assertEqual(shared, [("all ranks", 4), ("even ranks", 2), ("odd ranks", 2)])

    def test_train(self):
        self.trains(self.launch(4, self.built("train.cpp"), "--epochs", 6))

    def test_cartpole(self):
        output = self.start(self.built("cartpole.cpp")).succeeds()
        self.assertGreaterEqual(float(re.findall(r"mean return ([\d.]+)", output)[-1]), 180)
        self.assertRegex(output, "replacing simulator 3: .*SIGKILL")

    def test_unity(self):
        output = self.start(self.built("unity.c"), BUILD / "bin/player.x86_64", 0).succeeds()
        self.assertRegex(output, r"continuous actions(?s:.*)total reward: [1-9]")

    def test_jpeg_loader(self):
        maker = self.folder / "make_jpegs"
        source = ROOT / "tests/interop/jpeg/make_jpegs.c"
        subprocess.run(["cc", source, "-o", maker, "-lturbojpeg"], check=True)
        self.start(maker).succeeds()
        output = self.start(self.built("jpeg_loader.c"), ".", 2).succeeds()
        self.assertRegex(output, "epoch 1: 70 images, 3 bad, .* mean centre pixel 1.0 0.5 0.0")

    def test_gloo_allreduce(self):
        output = self.launch(4, self.built("gloo_allreduce.cpp")).succeeds()
        self.assertEqual(output.count("has the sum 10\n"), 4, output)


class AsReleased(Examples, Case):
    """Compiled with the first release's headers, and linked to its library."""

    way = "as_released"


class Shared(Examples, Case):
    way = "shared"

    # Only in this way, since it takes as long to compile as all the others.
    def test_torch_train(self):
        self.trains(self.launch(2, self.built("torch_train.cpp"), "--epochs", 6))


class Static(Examples, Case):
    way = "static"


class DemoCheckpoint(Case):
    def test_todays_demo_has_the_released_demos_weights_and_trains_on(self):
        def until(epochs):
            return "--checkpoint", "state", "--epochs", epochs

        demo = built("train.cpp", "as_released")
        then = self.launch(4, demo, *until(3), LD_PRELOAD=RELEASED_LIBRARY).succeeds()
        ending = re.search(r"weights \w+ on all 4 ranks\ntest accuracy .*", then)[0]
        self.assertIn(f"resuming at step 36\n{ending}", self.launch(4, TRAIN, *until(3)).succeeds())
        later = self.launch(3, TRAIN, *until(6))
        self.trains(later)
        self.assertIn("resuming at step 36\nepoch 4/6 ", later.output)
