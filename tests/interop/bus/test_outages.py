"""Links whose packets the kernel drops or rejects for a while."""

import itertools
import re
import signal
import tempfile
from pathlib import Path

from hosts import Host, run
from launching import ENVIRONMENT, PCOORD
from parties import Case, Filter, Party
from peers import PATIENCE, eventually, free_port, freeze, start


class Outages(Case):
    def outlast(self, pair, senders, verdict="drop", calls=2):
        network = Filter(self)
        if verdict == "drop":
            network.drop_for_good()
        network.begin(verdict)
        for sender in senders:
            pair[sender].do("emit", 1000, 1000)
        eventually(lambda: network.calls() >= calls)
        network.end()
        for sender in senders:
            pair[1 - sender].do("take", 1000)
        self.exchange(pair)
        pair[0].do("leave")
        self.assertRegex(pair[1].ask("take", 1), "0 left")

    def ranks(self):
        ranks = self.job([{}, {}])
        self.all_do(ranks, "open", "mesh", 0, 0)
        self.exchange(ranks)
        return ranks

    def test_silence_while_the_caller_sends(self):
        self.outlast(self.pair(), [1])

    def test_silence_while_only_the_listener_sends(self):
        self.outlast(self.pair(), [0])

    def test_silence_between_ranks(self):
        self.outlast(self.ranks(), [0, 1])

    def test_resets_for_longer_than_a_dead_peer_is_given(self):
        self.outlast(self.pair(), [0, 1], "reject with tcp reset", calls=12)

    def test_resets_between_ranks(self):
        self.outlast(self.ranks(), [0, 1], "reject with tcp reset", calls=12)

    def test_silence_between_the_ranks_of_a_star_on_redis(self):
        port = free_port()
        start(self, ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""])
        ranks = self.job_at(f"redis://127.0.0.1:{port}", [{}, {}])
        self.all_do(ranks, "open", "star", 0, 0)
        network = Filter(self)
        network.begin("drop", match=f"tcp sport != {port} tcp dport != {port}")
        self.all_do(ranks, "emit", 1000, 1000)
        eventually(lambda: network.calls() >= 2)
        network.end()
        self.all_do(ranks, "take", 1000)

    def test_a_link_comes_back_although_every_call_is_slow(self):
        pair = self.pair(timeout_ms=20000)
        network = Filter(self)
        network.drop_for_good()
        network.slow_calls()
        self.exchange(pair)

    def test_a_rank_that_leaves_unheard_and_stays_in_its_job_is_not_waited_for(self):
        for topology, leaver in itertools.product(("mesh", "star"), (0, 1)):
            with self.subTest(topology, leaver=leaver):
                ranks = self.job([{}, {}])
                self.all_do(ranks, "open", topology, 0, 600000)
                network = Filter(self)
                network.begin("reject with tcp reset")
                self.all_do(ranks, "emit", 1, 8)
                self.assertRegex(ranks[leaver].ask("leave", 0), "may not have reached")
                self.assertRegex(
                    ranks[1 - leaver].ask("take", 1), f"{leaver} was lost: it shut down"
                )
                self.doCleanups()

    def test_silence_beyond_the_timeout_loses_an_idle_peer_and_a_busy_one(self):
        pair = self.pair(timeout_ms=100)
        Filter(self).begin("drop")
        pair[0].do("emit", 1, 8)
        for index, party in enumerate(pair):
            self.assertRegex(
                party.ask("take", 1), f"{1 - index} was lost: .* not back within 100 ms"
            )

    def test_a_path_that_lets_calls_through_but_no_events_is_given_up(self):
        pair = self.pair(timeout_ms=100)
        Filter(self).begin("drop", match="meta length > 1000")
        pair[1].do("emit", 1, 2000)
        self.assertRegex(pair[1].ask("take", 1), "0 was lost: .* not back within 100 ms")

    def test_a_stopped_peer_with_a_full_socket_is_not_silent(self):
        listener, caller = self.pair(timeout_ms=100)
        freeze(caller.process)
        listener.do("emit", 400, 65536)
        # TCP then waits for longer between its probes than silence and the timeout come to.
        eventually(lambda: re.search(r"backoff:6", run("ss", "-Htni")))
        caller.process.send_signal(signal.SIGCONT)
        caller.do("take", 400)
        self.exchange([listener, caller])

    def test_two_nodes_of_pcoord_run_are_cut_off_from_each_other(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        hosts, ranks = [], []
        for index, name in enumerate(("alpha", "beta")):
            hosts.append(Host(name, f"10.78.0.{index + 1}", folder / "hosts", folder))
            self.addCleanup(hosts[-1].remove)
            flags = ["--nnodes", 2, "--node-rank", index, "--master-addr", "10.78.0.1", "-n", 1]
            launcher = [*hosts[-1].enter, PCOORD, "run", *flags, "--"]
            ranks.append(
                Party(self, lambda party, it=launcher: start(self, [*it, *party], env=ENVIRONMENT))
            )
        self.all_do(ranks, "join")
        self.all_do(ranks, "open", "mesh", 0, 0)
        self.exchange(ranks)
        filters = [Filter(self, host.enter) for host in hosts]
        # Calls to the bus's own port are counted, whatever else the nodes dial.
        for network in filters:
            listeners = run(*network.enter, "ss", "-Htlnp")
            port = re.search(r":(\d+) .*bus_party", listeners)[1]
            network.begin("drop", match=f"tcp dport {port}")
            network.begin("drop", match="iif eth0")
        self.all_do(ranks, "emit", 1000, 1000)
        eventually(lambda: sum(network.calls() for network in filters) >= 2)
        for network in filters:
            network.end()
        self.all_do(ranks, "take", 1000)
        self.exchange(ranks)
        for rank in ranks:
            rank.stream.close()
        self.assertEqual([rank.process.wait(PATIENCE) for rank in ranks], [0, 0])
