"""A job of trainer.c on five hosts, and the means to watch it and to reach its processes."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from hosts import Host, run
from launching import ENVIRONMENT, PCOORD
from record import Record, build_trainer

NODES, RANKS_ON_A_NODE = 5, 2
# Seconds of silence after which a rank or a node is lost.
TIMEOUT = 1
PATIENCE = 30
# No fault here should need --rejoin-timeout, so a job that waits for it fails the run.
FLAGS = f"""--nnodes 1:{NODES} -n {RANKS_ON_A_NODE} --restart rejoin
    --rdzv-endpoint 10.78.0.1,10.78.0.2,10.78.0.3
    --min-ranks 1 --max-restarts 1000000000 --backoff 0 --rejoin-timeout {2 * PATIENCE}s
    --node-timeout {TIMEOUT}s --heartbeat-timeout {TIMEOUT}s --timestamps""".split()


@contextmanager
def folder_for_logs(seed):
    """In memory, since a rank that waits for a busy disk looks frozen."""
    kept = Path(tempfile.mkdtemp(prefix="pcoord-chaos-"))
    print(f"seed {seed}; a failure leaves its logs in {kept}", flush=True)
    folder = kept / "memory"
    run("mount", "--mkdir", "-t", "tmpfs", "chaos", folder)
    try:
        yield folder
    finally:
        shutil.copytree(folder, kept, dirs_exist_ok=True)
        run("umount", "--lazy", folder)
    shutil.rmtree(kept)


def wait(what, question, interval=0.02):
    """Polls, since neither a file nor /proc announces a change."""
    deadline = time.monotonic() + PATIENCE
    while not (answer := question()):
        assert time.monotonic() < deadline, f"{PATIENCE} s passed before {what}"
        time.sleep(interval)
    return answer


class Node:
    """A host and its launcher. Pids are those of the host's own namespace."""

    def __init__(self, number, folder, arguments=(*FLAGS, "./trainer", "record")):
        self.number, self.folder, self.arguments = number, folder, arguments
        self.name, self.address = f"host{number}", f"10.78.0.{number + 1}"
        self.boot()
        self.launch()

    def boot(self):
        self.host = Host(self.name, self.address, self.folder / "hosts", self.folder)
        self.proc = Path(f"/proc/{self.host.holder.pid}/root/proc")

    def launch(self):
        # nsenter stops when its child does, so a shell that is never frozen stands between.
        command = [*self.host.enter, "sh", "-c", '"$@"; exit $?', "-", PCOORD, "run"]
        command += ["--report", f"{self.name}.json", *self.arguments]
        with (self.folder / f"{self.name}.log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.launcher = subprocess.Popen(command, env=ENVIRONMENT, **streams)

    def log(self):
        return (self.folder / f"{self.name}.log").read_text()

    def report(self):
        return json.loads((self.folder / f"{self.name}.json").read_text())

    def states(self, pid):
        """Those of its live threads, as in ps."""
        try:
            files = [task / "stat" for task in (self.proc / f"{pid}/task").iterdir()]
            return {file.read_text().rpartition(") ")[2][0] for file in files} - set("ZX")
        except (FileNotFoundError, ProcessLookupError):
            return self.states(pid) if (self.proc / str(pid)).exists() else set()

    def processes(self):
        """All but the host's first, from old to young: the shell, the launcher, and the rest."""
        pids = sorted(int(name) for name in os.listdir(self.proc) if name.isdigit())
        return [pid for pid in pids[1:] if self.states(pid)]

    def signal(self, pid, number):
        process = os.open(self.proc / str(pid), os.O_DIRECTORY)
        try:
            signal.pidfd_send_signal(process, number)
        finally:
            os.close(process)

    def thaw(self, pids):
        # A launcher that wakes may kill and reap its ranks at once, so it wakes last.
        for pid in reversed(pids):
            if self.states(pid):
                self.signal(pid, signal.SIGCONT)

    def power_off(self):
        """Nobody is told."""
        self.host.unplug()
        self.host.remove()
        assert self.launcher.wait(PATIENCE) == -signal.SIGKILL, "the launcher outlived its host"


class Cluster:
    def __init__(self, folder):
        build_trainer(folder)
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        self.record, self.lock = Record(folder / "record"), threading.Lock()
        self.nodes = [Node(number, folder) for number in range(NODES)]

    def look(self, question):
        """Answers a question about the record as it is now."""
        with self.lock:
            self.record.read_on()
            return question(self.record)

    def wait(self, what, question):
        def ask():
            is_over = all(node.launcher.poll() is not None for node in self.nodes)
            answer = self.look(question)
            assert answer or not is_over, f"the job ended before {what}"
            return answer

        return wait(what, ask, 0.005)

    def wait_for_step(self, what, are_right):
        """Returns the members, once they are the right ones and have all made a further step."""
        step = self.look(lambda record: record.step)

        def members(record):
            ranks = record.training(step)
            return ranks if ranks and are_right(ranks) else None

        return self.wait(what, members)

    def wait_for_all(self):
        everyone = NODES * RANKS_ON_A_NODE
        return self.wait_for_step("all ranks made a step", lambda ranks: len(ranks) == everyone)

    def coordinator(self):
        """The node that has it, while all are members."""
        [status] = json.loads(run(*self.nodes[0].host.enter, PCOORD, "status", "--json"))["jobs"]
        assert len(status["voters"]) == NODES, status
        hosts = {rank["node"]: rank["host"] for rank in status["ranks"]}
        return next(node for node in self.nodes if node.name == hosts[status["coordinator"]])

    def stop(self, members):
        """Ends the job well, and checks every launcher's report against the record."""
        first = self.nodes[0]
        first.signal(first.processes()[1], signal.SIGUSR1)
        for node in self.nodes:
            assert node.launcher.wait(PATIENCE) == 0, f"the launcher of {node.name} failed"
            assert not node.processes(), f"processes are left on {node.name}"
            assert node.report() == first.report(), f"{node.name} has another report"
        assert self.look(lambda _: {rank.ending for rank in members}) == {"finished"}

        generations = first.report()["generations"]
        reported = [(it["generation"], it["world_size"], it["step"]) for it in generations]
        # The report keeps only the latest.
        oldest = reported[0][0] if reported else 1
        recorded = [(it.number, it.world_size, it.step) for it in self.record.generations.values()]
        recorded = sorted(it for it in recorded if it[0] >= oldest)
        assert reported == recorded, f"report and record differ in {set(reported) ^ set(recorded)}"

    def remove(self):
        for node in self.nodes:
            node.host.remove()
