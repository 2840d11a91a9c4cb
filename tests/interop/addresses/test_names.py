"""Names that come late, lead to an old address at first, or never come."""

import itertools
import signal
import subprocess
import time

from cluster import CALLS, FOREVER, PARTS, ClusterTest, Host, NameServer, next_line, shell
from peers import PATIENCE

SERVER, CLIENT, NAME_SERVER = "10.79.0.1", "10.79.0.96", "10.79.0.254"
# Packets to these vanish, as those to a deleted pod do. The resolver puts them before SERVER, since
# they share a longer prefix with CLIENT.
SILENT = [f"10.79.0.{number}" for number in range(100, 108)]
# Minutes pass in seconds.
HURRIED = ["faketime", "-f", "+0 x100"]


class Names(ClusterTest):
    serial = itertools.count()

    @classmethod
    def setUpClass(cls):
        shell(f"ip link add switch up type bridge; ip addr add {NAME_SERVER}/24 dev switch")
        # A bridge otherwise takes its address from whichever cable is plugged in.
        shell("ip link set switch address 02:00:00:00:00:fe")
        cls.names = NameServer(NAME_SERVER)

    def setUp(self):
        self.server, self.client = self.make_host(SERVER), self.make_host(CLIENT)
        for ip in SILENT:
            self.client.shell(f"ip neighbour add {ip} lladdr 02:00:00:00:00:01 dev eth0")

    def make_host(self, ip):
        host, cable = Host(self, NAME_SERVER), f"cable{next(self.serial)}"
        shell(f"ip link add {cable} up master switch type veth peer name eth0 netns {host.pid}")
        self.addCleanup(shell, f"ip link delete {cable}")
        host.shell(f"ip addr add {ip}/24 dev eth0; ip link set eth0 up")
        return host

    def new_name(self, *ips):
        name = f"pod-{next(self.serial)}.test"
        self.names.records[name] = ips
        return name

    def listen(self, part):
        listener = self.server.listen(part, f"{SERVER}:0")
        return listener, next_line(listener).removeprefix(f"{SERVER}:")

    def check_callers_follow(self, *first_ips, timeout_ms=PATIENCE * 1000):
        pairs = []
        for part, scheme in CALLS:
            name, (listener, port) = self.new_name(*first_ips), self.listen(part)
            pairs.append((listener, self.client.call(part, f"{scheme}{name}:{port}", timeout_ms)))
            self.names.change_after(1, name, SERVER)
        for pair in pairs:
            self.check_met(*pair)

    def test_callers_wait_for_a_late_name(self):
        self.check_callers_follow()
        self.check_callers_follow(timeout_ms=FOREVER)

    def test_callers_follow_a_name_from_an_address_that_refuses(self):
        self.check_callers_follow(CLIENT)

    def test_callers_follow_a_name_from_an_address_that_is_silent(self):
        self.check_callers_follow(SILENT[0])

    def test_a_client_of_redis_follows_its_name(self):
        self.server.serve_redis()
        for first_ips in ((), SILENT[:1]):
            name = self.new_name(*first_ips)
            caller = self.client.call("store", f"redis://{name}")
            self.names.change_after(1, name, SERVER)
            self.check_ends(caller)

    def test_silent_addresses_of_a_name_do_not_use_up_the_timeout(self):
        name, (listener, port) = self.new_name(*SILENT, SERVER), self.listen("channel")
        began = time.monotonic()
        self.check_met(listener, self.client.call("channel", f"{name}:{port}"))
        self.assertLess(time.monotonic() - began, len(SILENT))

    def test_a_timeout_names_each_address_that_was_tried(self):
        name = self.new_name(SILENT[0], SERVER)
        said = self.check_ends(self.client.call("store", f"{name}:1", 100), 1)
        self.assertIn(f"no connection to {name}:1", said)
        self.assertIn(f"{SILENT[0]}:1 did not answer", said)
        self.assertIn(f"nothing is listening on {SERVER}:1", said)

    def test_listeners_wait_for_their_name(self):
        for part in PARTS:
            with self.subTest(part):
                name = self.new_name()
                listener = self.server.listen(part, f"{name}:0")
                self.names.change_after(2, name, SERVER)
                address = next_line(listener)
                self.assertRegex(address, rf"^{SERVER}:\d+$")
                self.check_met(listener, self.client.call(part, address))

    def test_the_commands_say_which_name_they_wait_for(self):
        name, errors = self.new_name(), {"stderr": subprocess.PIPE}
        served = self.server.start("pcoord", "serve", f"{name}:29500", **errors)
        stopped = self.server.start("pcoord", "serve", f"{name}:29501", **errors)
        client = self.client.start("pcoord", "set", "--store", f"{name}:29500", "k", "v", **errors)
        for command in (served, stopped, client):
            self.assertRegex(next_line(command, "stderr"), f"{name} is not known.*trying again")
        stopped.terminate()
        self.check_ends(stopped, -signal.SIGTERM)
        self.names.change_after(0, name, SERVER)
        self.assertEqual(next_line(served), f"{SERVER}:29500")
        self.check_ends(client)
        served.terminate()
        self.check_ends(served)

    def test_a_typo_or_another_hosts_name_ends_a_listener(self):
        typo, theirs = self.new_name(), self.new_name(CLIENT)
        unknown = f"UNREACHABLE: .*the name {typo} is not known"
        expected = {}
        for part in PARTS:
            expected[self.server.listen(part, f"{typo}:0", FOREVER, HURRIED)] = unknown
        misplaced = self.server.listen("store", f"{theirs}:0", FOREVER)
        expected[misplaced] = f"INVALID: .*{theirs}:0 is not one of this host's.* leads to {CLIENT}"
        expected[self.server.listen("bus", f"{typo}:0", 50)] = unknown
        for process, pattern in expected.items():
            self.assertRegex(self.check_ends(process, 1), pattern)

    def test_a_caller_with_no_timeout_warns_of_a_name_and_waits_on(self):
        waiting = []
        for part, scheme in CALLS:
            name, (listener, port) = self.new_name(), self.listen(part)
            logging = ["env", "PCOORD_LOG=warn", "sh", "-c", 'exec "$@" 2>&1', "-"]
            caller = self.client.call(part, f"{scheme}{name}:{port}", FOREVER, logging)
            waiting.append((name, listener, caller))
        for name, listener, caller in waiting:
            self.assertRegex(next_line(caller), f"{name} is not known.*trying again")
            self.names.change_after(0, name, SERVER)
            self.check_met(listener, caller)

    def test_a_client_keeps_to_the_server_that_has_its_keys(self):
        """CuPy's client connects for each request, so a name that moves could lose them."""
        name = self.new_name(SERVER)
        for host, ip in ((self.server, SERVER), (self.client, CLIENT)):
            self.assertEqual(next_line(host.start("pcoord", "serve", f"{ip}:29500")), f"{ip}:29500")
        self.check_ends(self.client.start("pcoord", "set", "--store", f"{CLIENT}:29500", "k", "no"))
        waiting = self.client.start("pcoord", "get", "--store", f"cupy://{name}:29500", "k")
        self.names.change_after(1, name, CLIENT)
        self.check_ends(
            self.server.start("pcoord", "set", "--store", f"{SERVER}:29500", "k", "yes")
        )
        self.assertEqual(self.check_ends(waiting), "yes")
