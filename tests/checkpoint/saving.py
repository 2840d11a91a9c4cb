"""Jobs of puppets that save and restore, and what their files and memory look like."""

import fcntl
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

from launching import BUILD, ENVIRONMENT, PATIENCE
from puppets import RangeTest, do, eventually, join, read_lines, tell

MIB = 1 << 20


def save(ranks, step, flush=False):
    do(ranks, "save", step)
    if flush:
        do(ranks, "flush")


def restore(ranks, step, source):
    """All get this checkpoint, and every byte is right. Returns the rest of what they were told."""
    [answer] = set(do(ranks, "restore"))
    found, place, world_size, length, damage = answer.split(" ", 4)
    assert (int(found), place) == (step, source), answer
    assert do(ranks, "check", 1 + int(length) // 3) == ["right"] * len(ranks)
    return SimpleNamespace(world_size=int(world_size), length=int(length), damage=damage)


def fail(ranks, order, status, *parts):
    for rank in tell(ranks, order):
        rank.answer(status, *parts)


def times_out(rank, order, *parts):
    """Repeats the order until its reason is this one, since news takes a moment to spread."""
    eventually(lambda: all(map(rank.tell(order).answer("TIMEOUT").__contains__, parts)))


def kill(launcher):
    """Returns once both of its processes have gone, and so write nothing more."""
    launcher.kill()
    launcher.reader.join(PATIENCE)


def memory_of(launcher):
    """The bytes in its checkpoints' shared memory, by what each is for."""
    # One look takes time, and may count a copy together with the one that replaces it.
    seen = None
    while seen != (seen := look_at_memory(launcher)):
        pass
    return seen


def look_at_memory(launcher):
    [supervisor] = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    files = {}
    for link in Path(f"/proc/{supervisor}/fd").iterdir():
        try:
            name, found = str(link.readlink()), link.stat()
        except FileNotFoundError:
            continue
        if name.startswith("/memfd:pcoord-checkpoint"):
            kind = name.split()[0].removeprefix("/memfd:pcoord-checkpoint")[1:] or "own"
            files[found.st_ino] = kind, found.st_blocks * 512
    kinds = "own", "copy", "unwritten"
    return {kind: sum(size for it, size in files.values() if it == kind) for kind in kinds}


class Disk:
    """The controls of disk.c."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.env = {"LD_PRELOAD": str(BUILD / "lib/libfaulty_disk.so"), "DISK": str(folder)}
        self.gate = (folder / "gate").open("w")
        self.full = folder / "full"

    def stall(self):
        fcntl.flock(self.gate, fcntl.LOCK_EX)

    def resume(self):
        fcntl.flock(self.gate, fcntl.LOCK_UN)

    def calls(self):
        return [line.split(" ", 1) for line in read_lines(self.folder / "log")]

    def await_stalls(self, count):
        eventually(lambda: [call for call, _ in self.calls()].count("stall") >= count)


class SavingTest(RangeTest):
    def setUp(self):
        super().setUp()
        self.directory = self.folder / "saved"
        self.env = {}

    def launch(self, *args, **options):
        launcher = super().launch(*args, **{"env": self.env, **options})
        self.addCleanup(kill, launcher)
        return launcher

    def faulty_disk(self):
        disk = Disk(self.folder / "disk")
        self.addCleanup(disk.gate.close)
        self.env = disk.env
        return disk

    def open(self, ranks, length=None, on_disk=True):
        """By default no two parts have one length, and one is empty."""
        for rank in ranks:
            rank.do("length", length or (0 if rank.info.rank == 1 else 70001 + rank.info.rank))
        do(ranks, "open", self.directory if on_disk else "")
        return ranks

    def saving_job(self, size, *flags, **options):
        launcher = self.start("-n", size, "--backoff", 0, *flags)
        return launcher, self.open(join(self.started(launcher, size)), **options)

    def without_launcher(self, size):
        """Ranks under plain variables."""
        owner = SimpleNamespace(listener=self.listen(), so_far=lambda: "")
        place = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
        self.port = self.reserve_port()
        for rank in range(size):
            variables = {**place, "RANK": rank, "LOCAL_RANK": rank} if size > 1 else {}
            env = {**ENVIRONMENT, **self.env, **{k: str(v) for k, v in variables.items()}}
            process = subprocess.Popen(
                [BUILD / "bin/puppet", owner.listener.getsockname()], env=env
            )
            self.addCleanup(process.wait)
            self.addCleanup(process.kill)
        return join(self.started(owner, size))

    def checkpoints(self, name="state"):
        """Oldest first."""
        return sorted((self.directory / name).glob("[0-9]*"))

    def steps_on_disk(self, name="state"):
        return [
            json.loads((it / "manifest.json").read_text())["step"] for it in self.checkpoints(name)
        ]

    def assert_only_checkpoints(self, *steps):
        self.assertEqual(self.steps_on_disk(), list(steps))
        hidden = [it for it in os.listdir(self.directory / "state") if it.startswith(".")]
        self.assertEqual(hidden, [".lock"])

    def checkpoint_status(self, launcher):
        [status] = self.status(launcher)["checkpoints"]
        return SimpleNamespace(**status)

    def await_complete(self, launchers, step):
        for launcher in launchers:
            eventually(lambda it=launcher: self.checkpoint_status(it).step_in_memory == step)
