"""Checkpoints as files: the format, damage, a disk that fails, and `pcoord checkpoint`."""

import json
import os
import shutil
import unittest
import zlib
from pathlib import Path

from puppets import do, finish, join, tell
from saving import SavingTest, fail, kill, restore, save

VERSION_1 = Path(__file__).resolve().parent / "version_1"


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


def part(checkpoint, rank):
    [path] = checkpoint.glob(f"rank-{rank:05}-*.bin")
    return path


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "does not match its checksum": lambda it: flip(part(it, 3), -1),
    "rank-00000-": lambda it: flip(part(it, 0), 0),
    "has 70002 bytes, not 70003": lambda it: os.truncate(part(it, 2), 70002),
    "has 1 bytes, not 0": lambda it: part(it, 1).write_text("\0"),
    "rank-00001-00000000.bin is missing": lambda it: part(it, 1).unlink(),
    "manifest.json is missing": lambda it: (it / "manifest.json").unlink(),
    "manifest": lambda it: os.truncate(it / "manifest.json", 100),
    "its own checksum": lambda it: edit(it / "manifest.json", '"step": 2', '"step": 3'),
    "is not a file": lambda it: ((path := part(it, 1)).unlink(), os.mkfifo(path)),
}


class Disk(SavingTest):
    def saved(self, *steps, size=4):
        launcher, ranks = self.saving_job(size)
        for step in steps:
            save(ranks, step, flush=True)
        finish(ranks, launcher)
        return self.checkpoints()

    def test_four_ranks_restore_on_one_three_and_seven(self):
        self.saved(1, 2)
        for size in 1, 3, 7:
            launcher, ranks = self.saving_job(size)
            self.assertEqual(self.checkpoint_status(launcher).step_on_disk, 2)
            found = restore(ranks, 2, "disk")
            self.assertEqual((found.world_size, found.length, found.damage), (4, 210008, ""))
            self.assertEqual(do(ranks, "check", 1001), ["right"] * size)
            finish(ranks, launcher)

    def test_256_parts_restore_on_two_ranks(self):
        self.saved(1, size=256)
        self.assertEqual(restore(self.saving_job(2)[1], 1, "disk").world_size, 256)

    def test_each_kind_of_damage_is_named_and_the_one_before_is_taken(self):
        newest = self.saved(1, 2)[1]
        whole = shutil.copytree(newest, self.folder / "whole")
        for words, damage in DAMAGE.items():
            with self.subTest(words):
                damage(newest)
                nodes = self.cluster(2, "--nnodes", 2)
                ranks = self.open(join(self.all_started(nodes)))
                self.assertIn(words, restore(ranks, 1, "disk").damage)
                nodes[1].expect("restoring step 1, since .*step-2.* is damaged")
                finish(ranks, *nodes)
                listing = self.pcoord("checkpoint", self.directory)
                self.assertEqual(listing.returncode, 1)
                self.assertRegex(listing.stdout, f"damaged: .*{words}.*\n.*step 1, .* ok\n$")
                shutil.rmtree(newest)
                shutil.copytree(whole, newest)

    def test_damage_to_all_is_never_reported_as_none(self):
        older, newest = self.saved(1, 2)
        (newest / "manifest.json").unlink()
        flip(part(older, 0), 5)
        _, ranks = self.saving_job(2)
        fail(
            ranks, "restore", "PROTOCOL", "step-2", "manifest.json is missing", "step-1", "checksum"
        )
        self.assertEqual(self.checkpoints(), [older, newest])

    def test_a_newer_version_is_refused_and_never_deleted(self):
        newest = self.saved(1, 2)[1]
        edit(newest / "manifest.json", '"version": 1', '"version": 2')
        _, ranks = self.saving_job(2)
        fail(ranks, "restore", "UNSUPPORTED", "step-2", "has version 2", "up to version 1")
        self.assertIn("unreadable: its manifest has", self.pcoord("checkpoint", newest).stdout)
        for step in 3, 4, 5:
            save(ranks, step, flush=True)
        self.assertEqual(self.steps_on_disk(), [2, 4, 5])

    def test_only_its_own_old_checkpoints_are_deleted(self):
        marked, _ = self.saved(1, 2)
        others = [marked / "best.txt", self.directory / "state/notes", self.directory / "notes"]
        for path in others:
            path.write_text("mine")
        launcher = self.start("-n", 2)
        ranks = join(self.started(launcher, 2))
        do(ranks, "keep", 3)
        for step in range(3, 8):
            save(self.open(ranks) if step == 3 else ranks, step, flush=True)
        self.assert_only_checkpoints(1, 5, 6, 7)
        self.assertEqual([path.read_text() for path in others], ["mine"] * 3)

    def test_a_damaged_checkpoint_does_not_push_a_sound_one_out(self):
        flip(part(self.saved(1, 2)[1], 0), 0)
        _, ranks = self.saving_job(2)
        restore(ranks, 1, "disk")
        save(ranks, 3, flush=True)
        self.assertEqual(self.steps_on_disk(), [1, 2, 3])
        save(ranks, 4, flush=True)
        self.assertEqual(self.steps_on_disk(), [3, 4])

    def test_the_manifest_comes_last_and_the_old_goes_after_that_is_durable(self):
        self.saved(1, 2)
        disk = self.faulty_disk()
        self.saved(3, size=2)

        def kind(path):
            name = Path(path).name
            if name.startswith(".unfinished-"):
                return "old" if "deletion" in name else "file" if "." in name[1:] else "folder"
            return name.split("-")[0]

        self.assertEqual(
            [f"{call} {kind(path)}" for call, path in disk.calls()],
            [
                *["fsync file", "rename rank"] * 2,
                *["fsync folder"] * 2,
                *["fsync file", "rename manifest.json", "fsync folder"],
                *["rename 0002", "fsync state", "rename old"],
            ],
        )

    def test_a_full_disk_is_named_and_tried_again(self):
        self.saved(1, 2)
        disk = self.faulty_disk()
        launcher, ranks = self.saving_job(2)
        disk.full.touch()
        for step in 3, 4:
            save(ranks, step)
            fail(ranks, "flush", "SYSTEM", f"writing step {step}: No space left", "saved")
        self.assertIn("No space left", self.checkpoint_status(launcher).problem)
        self.assert_only_checkpoints(1, 2)
        restore(ranks, 4, "memory")
        save(ranks, 5)
        fail(ranks, "flush", "SYSTEM")
        disk.full.unlink()
        do(ranks, "flush")
        finish(ranks, launcher)
        self.assertEqual(len(launcher.find("No space left")), 1)
        self.assert_only_checkpoints(2, 5)

    def test_a_last_write_that_fails_unheard_fails_the_job(self):
        self.faulty_disk().full.touch()
        launcher, ranks = self.saving_job(2)
        save(ranks, 1)
        tell(ranks, "exit", 0)
        launcher.ends_with(1).expect("writing step 1: No space left")
        self.assertEqual((launcher.report["exit_code"], launcher.cause["kind"]), (1, "launcher"))
        launcher, ranks = self.saving_job(2)
        save(ranks, 1)
        fail(ranks, "flush", "SYSTEM")
        finish(ranks, launcher)
        self.assert_only_checkpoints()

    def test_a_folder_that_cannot_be_written_is_named_at_once(self):
        _, [rank] = self.job(1)
        self.directory.touch()
        rank.tell("open", self.directory).answer("SYSTEM", str(self.directory), "Not a directory")
        rank.tell("open", "/proc/saved").answer("SYSTEM", "creating", "/proc/saved")
        self.directory.unlink()
        save(self.open([rank]), 1, flush=True)

    def test_a_second_job_is_refused_but_may_read(self):
        first, ranks = self.saving_job(2)
        save(ranks, 1, flush=True)
        _, [second] = self.job(1)
        for rank in second, *self.without_launcher(1):
            rank.tell("open", self.directory).answer("REFUSED", "another running job")
        second.do("read-only")
        second.tell("open", self.folder / "mistyped").answer("SYSTEM", "No such file")
        restore(self.open([second]), 1, "disk")
        second.tell("save", 2).answer("INVALID", "only for reading")
        save(ranks, 2, flush=True)
        restore([second], 2, "disk")
        kill(first)
        restore(self.saving_job(1)[1], 2, "disk")

    def test_a_second_path_to_an_open_folder_is_refused(self):
        _, [rank] = self.saving_job(1)
        save([rank], 1, flush=True)
        (self.folder / "link").symlink_to(self.directory)
        rank.tell("open", self.folder / "link").answer("REFUSED", "by another path")

    def test_a_job_that_no_lock_has_stopped_is_noticed(self):
        _, ranks = self.saving_job(2)
        (self.directory / "state/.lock").unlink()
        self.saved(9)
        save(ranks, 1)
        fail(ranks, "flush", "REFUSED", "another job has saved", "step-9")
        self.assertEqual(self.steps_on_disk(), [9])

    def test_what_a_killed_job_left_unfinished_is_ignored_and_deleted(self):
        disk = self.faulty_disk()
        launcher, ranks = self.saving_job(2)
        disk.stall()
        save(ranks, 1)
        disk.await_stalls(1)
        kill(launcher)
        fail(self.saving_job(1)[1], "restore", "NOT_FOUND")
        self.assert_only_checkpoints()

    def test_the_format_is_the_manuals(self):
        [checkpoint] = self.saved(12)
        self.assertEqual(checkpoint.name, "0001-0000-000001-step-12")
        manifest = json.loads((checkpoint / "manifest.json").read_text())
        crc32 = manifest.pop("crc32")
        self.assertEqual(zlib.crc32(json.dumps(manifest, separators=",:").encode()), crc32)
        self.assertEqual(
            list(manifest), ["format", "version", "step", "job", "generation", "number", "parts"]
        )
        for it in manifest["parts"]:
            data = (checkpoint / it["file"]).read_bytes()
            self.assertEqual((len(data), zlib.crc32(data)), (it["size"], it["crc32"]))

    def test_a_checkpoint_of_version_1_opens_whole(self):
        self.directory = shutil.copytree(VERSION_1, self.directory)
        _, ranks = self.saving_job(2)
        found = restore(ranks, 120, "disk")
        self.assertEqual((found.world_size, found.length, found.damage), (4, 1033, ""))
        save(ranks, 1, flush=True)
        self.assertEqual(self.steps_on_disk(), [120, 1])

    def test_the_command_lists_at_each_level(self):
        older, newest = self.saved(1, 2)
        lines = [f"{it}: step {it.name[-1]}, 4 ranks, 210008 bytes, ok\n" for it in (newest, older)]
        for path, count in (self.directory, 2), (newest.parent, 2), (newest, 1):
            result = self.pcoord("checkpoint", path)
            self.assertEqual((result.returncode, result.stdout), (0, "".join(lines[:count])))
        flip(part(older, 0), 0)
        self.assertIn("unchecked", self.pcoord("checkpoint", "--no-verify", older).stdout)
        listing = json.loads(self.pcoord("checkpoint", "--json", self.directory).stdout)
        self.assertEqual(listing["version"], 1)
        sound = {"path": str(newest), "step": 2, "world_size": 4, "bytes": 210008}
        self.assertEqual(listing["checkpoints"][0], {**sound, "state": "ok", "problem": None})
        self.assertEqual(listing["checkpoints"][1]["state"], "damaged")

    def test_the_command_names_what_it_cannot_list(self):
        for path, words in (self.folder, "has no checkpoint"), (self.directory, "No such file"):
            result = self.pcoord("checkpoint", path)
            self.assertEqual((result.returncode, result.stdout), (1, ""))
            self.assertIn(words, result.stderr)
        odd = self.folder / "a\x1b[2J\nb/0001-0000-000001-step-1"
        odd.mkdir(parents=True)
        [line] = self.pcoord("checkpoint", self.folder).stdout.splitlines()
        self.assertNotIn("\x1b", line)


if __name__ == "__main__":
    unittest.main()
