"""Two hosts with only link-local IPv6, whose interfaces differ in name and in number."""

from cluster import CALLS, PARTS, ClusterTest, Host, next_line


class LinkLocal(ClusterTest):
    def setUp(self):
        self.near, self.far = Host(self, "127.0.0.1"), Host(self, "127.0.0.1")
        # Each also has a link to nowhere, whose number is that of the other's real link.
        self.near.shell(
            f"ip link add near0 index 7 type veth peer name far0 index 5 netns {self.far.pid}"
        )
        for host, link, ip, decoy in ((self.near, "near0", "a", 5), (self.far, "far0", "b", 7)):
            host.shell(
                f"ip link add decoy index {decoy} type veth peer name nowhere index 9\n"
                f"for link in {link} decoy nowhere; do\n"
                "  ip link set $link addrgenmode none; ip link set $link up\n"
                "done\n"
                f"ip addr add fe80::{ip}/64 dev {link} nodad\n"
                f"ip addr add fe80::d{ip}/64 dev decoy nodad"
            )

    def check_each_call(self, listen_on, call):
        """`call` makes the caller's address from the one that the listener gives."""
        pairs = []
        for part, scheme in CALLS:
            listener = self.near.listen(part, listen_on)
            pairs.append((listener, self.far.call(part, scheme + call(next_line(listener)))))
        for pair in pairs:
            self.check_met(*pair)

    def test_each_side_names_its_own_interface(self):
        self.check_each_call("[fe80::a%near0]:0", lambda given: given.replace("%7", "%far0"))

    def test_each_side_numbers_its_own_interface(self):
        self.check_each_call("[fe80::a%7]:0", lambda given: given.replace("%7", "%5"))

    def test_no_zone_is_needed(self):
        self.check_each_call("[fe80::a]:0", lambda given: given)

    def test_a_bus_with_no_zone_listens_on_each_link_that_has_its_address(self):
        self.near.shell("ip addr add fe80::a/64 dev decoy nodad")
        listener = self.near.listen("bus", "[fe80::a]:0")
        self.check_met(listener, self.far.call("bus", next_line(listener)))

    def test_a_jobs_bus_links_its_ranks(self):
        nodes = []
        for rank, (host, link) in enumerate([(self.near, "near0"), (self.far, "far0")]):
            flags = ["--nnodes", 2, "--node-rank", rank, "--master-addr", f"fe80::a%{link}"]
            nodes.append(host.start("pcoord", "run", *flags, "--no-labels", "address_party", "job"))
        self.assertEqual([self.check_ends(node) for node in nodes], ["word\n"] * 2)

    def test_redis(self):
        self.near.serve_redis()
        for zone in ("%far0", "%25far0", "%5", ""):
            self.check_ends(self.far.call("store", f"redis://[fe80::a{zone}]:6379/1"))

    def test_the_commands(self):
        address = next_line(self.near.start("pcoord", "serve", "[fe80::a%near0]:0"))
        self.assertRegex(address, r"^\[fe80::a%7\]:\d+$")
        self.check_ends(self.near.start("pcoord", "set", "--store", address, "key", "value"))
        zoned = address.replace("%7", "%far0")
        got = self.check_ends(self.far.start("pcoord", "get", "--store", zoned, "key"))
        self.assertEqual(got, "value")

    def test_another_hosts_zone_is_named(self):
        for part in PARTS:
            for begin in (self.far.listen, self.far.call):
                said = self.check_ends(begin(part, "[fe80::a%near0]:1"), 1)
                self.assertRegex(said, "INVALID: .*%near0.* is not an interface of this host")
