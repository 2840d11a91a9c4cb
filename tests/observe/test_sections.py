"""pcoord_job_section: its limits, and its names wherever they are shown."""

import json
import os
import subprocess
import unittest

from observing import MARKER, ObservingTest, samples, scrape, until

NASTY = 'a"b\\c\nrank 9\x1b[2J{é}'


class Sections(ObservingTest):
    def mark(self, *names):
        self.trace = self.folder / "trace.json"
        flags = ["--metrics", "127.0.0.1:0", "--trace", self.trace]
        launcher = self.launch(*flags, "--", MARKER, "names", *names, stdin=subprocess.PIPE)
        self.addCleanup(launcher.process.stdin.close)
        launcher.expect("marked")
        job = until(lambda: self.view("status", launcher), lambda job: job["sections"])
        return launcher, [it["section"] for it in job["sections"] if it["section"] != "unmarked"]

    def traced(self, launcher):
        launcher.process.stdin.close()
        launcher.ends_with(0)
        return {
            it["name"]
            for it in json.loads(self.trace.read_text())["traceEvents"]
            if it["ph"] == "X"
        }

    def test_a_name_stays_text_everywhere(self):
        launcher, sections = self.mark(os.fsdecode(b"\xff"), NASTY)
        self.assertCountEqual(sections, [NASTY, "\ufffd"])
        self.assertEqual(self.view("stacks", launcher)["recent"][0]["sections"][-1], NASTY)
        for command in ("status", "stacks"):
            text = self.show(command, launcher)
            self.assertIn("{é}", text)
            self.assertNotRegex(text, "\x1b|\nrank 9")
        self.assertIn('section="a\\"b\\\\c\\nrank 9\\\\u{1b}[2J{é}"} ', scrape(launcher))
        self.assertEqual(self.traced(launcher), {NASTY, "\ufffd"})

    def test_a_name_keeps_63_bytes(self):
        _, sections = self.mark("a" * 63, "b" * 63 + "1", "b" * 4000, "")
        self.assertCountEqual(sections, ["a" * 63, "b" * 63])

    def test_names_beyond_56_are_counted_as_other(self):
        names = [f"layer {number}" for number in range(60)]
        launcher, sections = self.mark(*names)
        self.assertCountEqual(sections, [*names[:56], "other"])
        self.assertEqual(sum(name.startswith("section_seconds") for name in samples(launcher)), 58)

    def test_a_mark_makes_no_system_call(self):
        self.launch("--", MARKER, "quietly").ends_with(0)

    def test_threads_may_mark_at_once_and_a_fork_marks_nothing(self):
        trace = self.folder / "trace.json"
        self.launch("--trace", trace, "--", MARKER, "together").ends_with(0)
        names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
        self.assertNotIn("in the fork", names)
        self.assertTrue({"main 9", "other 9"} & names)

    def test_a_rank_that_overwrites_its_marks_does_not_harm_its_launcher(self):
        flags = ["--metrics", "127.0.0.1:0", "--trace", self.folder / "trace.json"]
        launcher = self.launch(*flags, "--", MARKER, "scribble", stdin=subprocess.PIPE)
        launcher.expect("scribbling")
        rates = set()
        while len(rates - {None}) < 2:
            rates.add(self.view("status", launcher)["steps_per_second"])
            self.assertNotIn("a bug in pcoord", self.show("stacks", launcher))
            self.assertIn("pcoord_steps_total", scrape(launcher))
        launcher.process.stdin.close()
        self.assertNotIn("panic", launcher.ends_with(0).text)
        json.loads((self.folder / "trace.json").read_text())

    def test_a_rank_runs_under_a_file_size_limit_that_leaves_no_room_for_marks(self):
        limited = ["sh", "-c", 'ulimit -f 500; exec "$@"', "sh"]
        self.launch("--", MARKER, "together", prefix=limited).ends_with(0)

    def test_marks_do_nothing_without_a_launcher(self):
        subprocess.run([MARKER, "together"], env={}, check=True, timeout=60)


if __name__ == "__main__":
    unittest.main()
