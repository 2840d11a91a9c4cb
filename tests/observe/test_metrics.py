"""--metrics. tests/interop/observe has Prometheus' own check."""

import os
import signal
import socket
import unittest
from urllib.parse import urlsplit

from launching import PATIENCE, actor
from observing import ObservingTest, metrics_url, samples, until

METRICS = ["--metrics", "127.0.0.1:0"]
RANK_1 = '{local_rank="1"}'


class Metrics(ObservingTest):
    def test_steps_sections_checkpoints_and_the_share_of_training(self):
        launcher = self.launch("-n", 2, *METRICS, *self.stepper("save=10"))
        launcher.expect("step 30", 2)
        seen = samples(launcher)
        self.assertEqual(
            (seen["generation"], seen["world_size"], seen["restarts_total"]), (0, 2, 0)
        )
        self.assertEqual(seen["rank" + RANK_1], 1)
        self.assertGreaterEqual(min(seen["step" + RANK_1], seen["steps_total" + RANK_1]), 30)
        self.assertGreaterEqual(seen["checkpoints_total" + RANK_1], 3)
        self.assertGreaterEqual(seen['checkpoint_step{name="state",place="memory"}'], 20)
        self.assertGreaterEqual(
            seen['section_seconds_total{local_rank="1",section="forward"}'], 0.6
        )
        self.assertIn('section_seconds_total{local_rank="1",section="collective"}', seen)
        self.assertGreaterEqual(seen["training_seconds_total" + RANK_1], 29 * 0.03)
        self.assertTrue(0 < seen["training_ratio"] < 1)

    def test_a_hung_job_does_not_count_as_training(self):
        launcher = self.launch("-n", 2, *METRICS, *self.stepper("mutex=0"))
        launcher.expect("at the bad step", 2)
        before = samples(launcher)
        after = until(
            lambda: samples(launcher),
            lambda it: it["training_ratio"] < before["training_ratio"] / 2,
        )
        self.assertEqual(
            after["training_seconds_total" + RANK_1], before["training_seconds_total" + RANK_1]
        )

    def test_counters_never_fall_through_restarts_and_rejoins(self):
        for restart in ("all", "rejoin"):
            flags = ["-n", 2, *METRICS, "--max-restarts", 1, "--restart", restart]
            launcher = self.launch(*flags, *self.stepper("meet=vote"))
            launcher.expect("step 20", 2)
            history = [samples(launcher)]
            os.kill(launcher.pids(2)[1], signal.SIGKILL)
            wanted = history[0]["steps_total" + RANK_1] + 10
            while history[-1]["steps_total" + RANK_1] < wanted or not history[-1]["restarts_total"]:
                history.append(samples(launcher))
            for name in filter(lambda name: "_total" in name, history[0]):
                values = [seen[name] for seen in history]
                self.assertEqual(values, sorted(values), name)
            self.assertGreaterEqual(history[-1]["generation"], 1)
            launcher.kill()

    def test_the_time_of_a_rank_that_dies_in_its_first_visit_to_a_section_stays(self):
        launcher = self.launch(*METRICS, "--max-restarts", 1, *self.stepper("nap=0"))
        name = 'section_seconds_total{local_rank="0",section="evaluate"}'
        before = until(lambda: samples(launcher).get(name))
        os.kill(launcher.pids(1)[0], signal.SIGKILL)
        launcher.expect("step 10")
        self.assertGreaterEqual(samples(launcher)[name], before)

    def test_the_restart_of_one_rank_is_counted_on_every_node(self):
        nodes = self.nodes(*METRICS, "--restart", "failed", "--max-restarts", 1, *actor("pid hang"))
        os.kill(nodes[0].pids(1)[0], signal.SIGKILL)
        until(lambda: samples(nodes[1])["restarts_total"] == 1)

    def test_their_number_does_not_grow_with_other_nodes(self):
        names = []
        for others in (1, 6):
            self.port = self.reserve_port()
            first = self.node(0, "-n", 2, *METRICS, *self.stepper())
            self.node(1, "-n", others, *self.stepper())
            first.expect("step 10", 2)
            names.append(samples(first).keys())
            first.kill()
        self.assertEqual(*names)

    def test_no_caller_holds_up_another_and_bad_requests_are_explained(self):
        launcher = self.launch(*METRICS, "sleep", 100)
        url = urlsplit(metrics_url(launcher))

        def call(request):
            caller = socket.create_connection((url.hostname, url.port), PATIENCE)
            self.addCleanup(caller.close)
            caller.sendall(request)
            return caller

        for _ in range(40):
            call(b"GET /met")
        start = b"GET /metrics?a=b HTTP/1.1\r\nX: "
        for request, status in [
            (start.ljust(8192 - 4, b"x") + b"\r\n\r\n", 200),
            (start.ljust(8192, b"x"), 431),
            (b"HEAD /metrics HTTP/1.0\n\n", 200),
            (b"GET / HTTP/1.1\r\n\r\n", 404),
            (b"POST /metrics HTTP/1.1\r\n\r\n", 405),
            (b"\x16\x03\x01", 400),
        ]:
            self.assertEqual(call(request).recv(12), b"HTTP/1.1 %d" % status)

    def test_a_bad_address_costs_no_run(self):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"127.0.0.1:{taken.getsockname()[1]}"
            result = self.pcoord("run", "--metrics", address, "echo", "ran")
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertRegex(result.stderr, f"--metrics: .*{address}")
        result = self.pcoord("run", "--metrics", "127.0.0.1:port", "true")
        self.assertEqual(result.returncode, 2)


if __name__ == "__main__":
    unittest.main()
