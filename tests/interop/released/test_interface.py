"""What scripts and programs of the first release rely on is still there."""

import json
import signal
from types import NoneType
from unittest import mock

import surface
from first_release import check_out
from launching import PCOORD, NodesTest, actor
from peers import eventually

# Each field of the first release's JSON, with its value in the job of the test, or else its type.
CAUSE = {
    "kind": "signal", "rank": 1, "node": 0, "host": str, "pid": int, "code": NoneType,
    "signal": signal.SIGSEGV, "out_of_memory": False, "summary": str, "message": str, "stack": str,
    "stderr_tail": "oops\n",
}  # fmt: skip
RANK = {"node": 0, "host": str, "pid": int, "restarts": 0}
ENDED = RANK | {"code": NoneType, "message": str}
REPORT = {
    "version": 1, "result": "failed", "exit_code": 128 + signal.SIGSEGV, "interrupted_by": NoneType,
    "restarts": 1, "cause": CAUSE, "retried": [CAUSE],
    "ranks": [
        ENDED | {"rank": 0, "outcome": "stopped", "signal": signal.SIGTERM},
        ENDED | {"rank": 1, "outcome": "cause", "signal": signal.SIGSEGV},
    ],
}  # fmt: skip
RUNNING = RANK | {"step": 2, "idle_ms": int}
WAIT = {"what": 'barrier "sync"', "absent": [1], "absent_count": 1}
JOB = {
    "launcher_pid": int, "command": str, "run_id": str, "state": "running", "attempt": 0,
    "ranks": [
        RUNNING | {"rank": 0, "state": "waiting", "waiting_on": [WAIT]},
        RUNNING | {"rank": 1, "state": "running", "waiting_on": []},
    ],
}  # fmt: skip
ENV = {
    "version": 1, "launcher": "pcoord", "reasons": [str], "rank": 0, "world_size": 1,
    "local_rank": 0, "local_size": 1, "node_rank": 0, "node_count": 1, "attempt": 0, "restarts": 0,
    "store": str, "token": str, "addresses": [str], "notes": [], "error": NoneType,
    "variables": {"PCOORD_RANK": "0", "PCOORD_TOKEN": "(hidden)"},
}  # fmt: skip

# Those of the last rank of two nodes with two ranks each.
VARIABLES = {
    "PCOORD_RANK RANK ROLE_RANK": "3",
    "PCOORD_WORLD_SIZE WORLD_SIZE ROLE_WORLD_SIZE": "4",
    "PCOORD_LOCAL_RANK LOCAL_RANK PCOORD_NODE_RANK GROUP_RANK": "1",
    "PCOORD_LOCAL_SIZE LOCAL_WORLD_SIZE PCOORD_NODE_COUNT GROUP_WORLD_SIZE": "2",
    "PCOORD_ATTEMPT TORCHELASTIC_RESTART_COUNT PCOORD_RESTARTS": "0",
    "TORCHELASTIC_MAX_RESTARTS": "5",
    "PYTHONUNBUFFERED TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "ROLE_NAME": "default",
    "MASTER_ADDR": "127.0.0.1",
    "PCOORD_OUTSIDE_TOKEN": "mine",
    "MASTER_PORT OMP_NUM_THREADS PCOORD_STORE PCOORD_LAUNCHER_STORE PCOORD_TOKEN": str,
    "PCOORD_RUN_ID TORCHELASTIC_RUN_ID": str,
}


def cut_to(expected, found):
    """What was found, without new fields, and with types where only types are expected."""
    if isinstance(expected, dict):
        return {name: cut_to(expected[name], found[name]) for name in expected if name in found}
    if isinstance(expected, list) and len(expected) == len(found):
        return list(map(cut_to, expected, found))
    return type(found) if isinstance(expected, type) else found


class Interface(NodesTest):
    maxDiff = None

    def assert_has(self, found, expected):
        self.assertEqual(cut_to(expected, found), expected)

    def test_functions_structs_constants_and_flags(self):
        """Against the first baseline itself, so that no edit of today's can hide a break."""
        check_out(self.folder, "tests/interop/abi/baseline")
        surface.describe(self.folder)
        with mock.patch.object(surface, "BASELINE", self.folder / "tests/interop/abi/baseline"):
            self.assertEqual(surface.breaks(self.folder), [])

    def test_the_report(self):
        script = actor("join 0=hang 1=complain:oops 1=segfault")
        job = self.launch("-n", 2, "--max-restarts", 1, *script)
        self.assert_has(job.ends_with(128 + signal.SIGSEGV).report, REPORT)

    def test_status(self):
        job = self.launch("-n", 2, *actor("join steps:2 pid 1=hang barrier:sync"))
        job.pids(2)

        def settled():
            status = json.loads(self.pcoord("status", "--json", job.pid).stdout)
            ranks = status["jobs"][0]["ranks"]
            return ranks[0]["waiting_on"] and all(rank["step"] == 2 for rank in ranks) and status

        self.assert_has(eventually(settled), {"version": 1, "jobs": [JOB]})

    def test_env(self):
        job = self.launch("--no-labels", PCOORD, "env", "--json")
        self.assert_has(json.loads(job.ends_with(0).text), ENV)

    def test_the_ranks_variables(self):
        nodes = self.nodes("-n", 2, "--max-restarts", 5, "env", env={"PCOORD_TOKEN": "mine"})
        found = dict(nodes[1].ends_with(0).find(r"^\[3\] (\w+)=(.*)"))
        self.assert_has(found, {n: v for names, v in VARIABLES.items() for n in names.split()})
