"""Command lines that must do the same under torchrun and under `pcoord run`."""

import signal
from dataclasses import dataclass, field


@dataclass
class Command:
    # One line for each node. Each flag is one word. The probe shows any variable that it is given.
    nodes: list[str]
    env: dict[str, str] = field(default_factory=dict)
    # Sent once all ranks are ready.
    signal: int = 0
    # Ours. torchrun exits with 1 after every failure.
    exit_code: int = 0


TWO_NODES = "--nnodes=2 --master-addr=127.0.0.1 --master-port=1234"
C10D = "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:29400 --rdzv-id=7"

COMMANDS = {
    "a_module": Command(["--standalone --nproc-per-node=2 --module probe --tee -r"]),
    "a_program_with_the_local_rank_macro": Command(
        ["--nproc-per-node=2 --no-python --tee=2 python probe.py gpu=${local_rank}"]
    ),
    "run_path": Command(["--run-path --start-method=fork --nproc-per-node=2 probe.py a"]),
    "tee_for_one_rank": Command(
        [
            "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=localhost:0 --rdzv-id=job "
            "--local-ranks-filter=0 --role=rank --tee=3 probe.py TORCHELASTIC_RUN_ID"
        ]
    ),
    "redirects_by_rank": Command(
        ["--nproc-per-node=3 --log-dir=logs --redirects=0:1,1:3 --tee=1:2,2:1 probe.py"]
    ),
    "a_filter_alone": Command(["--nproc-per-node=3 --local-ranks-filter=0,2 probe.py"]),
    "duplicated_lines_with_a_template": Command(
        [
            "--nproc-per-node=3 --log-dir=logs --tee=3 --local-ranks-filter=1,2 "
            "--duplicate-stdout-filters=absent,1,,5 --duplicate-stderr-filters=warn probe.py"
        ],
        {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${role_name} $rank/${local_rank} ${other}>"},
    ),
    "no_logs": Command(["--log-dir=/dev/null --redirects=3 probe.py"]),
    "virtual_local_ranks": Command(
        ["--nproc-per-node=2 --virtual-local-rank probe.py"], {"CUDA_VISIBLE_DEVICES": "5, 3,1"}
    ),
    "restarts_that_succeed": Command(
        ["--max-restarts=2 --monitor-interval=0.01 --log-dir=logs --tee=1 probe.py fail@0 fail@1"]
    ),
    "restarts_that_run_out": Command(["--max-restarts=1 probe.py fail@0 fail@1"], exit_code=7),
    "a_recorded_exception": Command(
        ["--log-dir=logs --redirects=1 probe.py raise"],
        {"TORCHELASTIC_ERROR_FILE": "cause.json"},
        exit_code=1,
    ),
    "a_signal_to_handle": Command(
        ["--signals-to-handle=SIGTERM,SIGUSR1 probe.py wait"], signal=signal.SIGUSR1, exit_code=3
    ),
    "a_rank_that_outstays_the_shutdown": Command(
        ["--shutdown-timeout=2 probe.py wait stubborn"], signal=signal.SIGQUIT, exit_code=131
    ),
    "a_static_endpoint_on_one_node": Command(
        [
            "--rdzv-endpoint=localhost:1234 --master-port=4321 --rdzv-conf=timeout=60 "
            "probe.py MASTER_ADDR MASTER_PORT"
        ]
    ),
    "a_local_address": Command(["--standalone --local-addr=127.0.0.2 probe.py MASTER_ADDR"]),
    "roles_and_a_tcp_url_on_two_nodes": Command(
        [
            f"{TWO_NODES} --node-rank={node} {flags} probe.py meet MASTER_ADDR MASTER_PORT"
            for node, flags in enumerate(["--role=learner", "--role=actor --nproc-per-node=2"])
        ],
        {"GLOO_SOCKET_IFNAME": "lo"},
    ),
    "c10d_with_a_chosen_host": Command(
        [
            f"{C10D} --node-rank=0 --rdzv-conf=is_host={is_host},join_timeout=90 "
            f"--local-addr={address} probe.py MASTER_ADDR"
            for is_host, address in [("true", "127.0.0.2"), ("0", "127.0.0.3")]
        ]
    ),
}
