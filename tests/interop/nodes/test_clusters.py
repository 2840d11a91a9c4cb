"""Launchers on hosts as clusters have them: late names, link-local IPv6, pods and AMD's GPUs."""

from hosts import Host, run
from launching import LaunchTest, actor, shell

JOIN = actor("join barrier:a info")


class Clusters(LaunchTest):
    def host(self, name, address, known=""):
        hosts_file = self.folder / f"hosts-{name}"
        hosts_file.write_text(f"127.0.0.1 localhost\n{known}\n")
        host = Host(name, address, hosts_file, self.folder)
        self.addCleanup(host.remove)
        return host

    def hosts(self, known=""):
        return [self.host("alpha", "10.78.0.1", known), self.host("beta", "10.78.0.2", known)]

    def start(self, hosts, *args, **options):
        return [self.launch("--nnodes", 2, *args, prefix=it.enter, **options) for it in hosts]

    def numbers(self, nodes):
        return [int(*node.ends_with(0).find(r"node (\d)/2")) for node in nodes]

    def test_a_name_may_resolve_late_or_at_first_to_a_host_that_has_gone(self):
        for before in "", "10.78.0.9 head":
            hosts = self.hosts(before)
            nodes = self.start(hosts, "--rdzv-endpoint", "head", *JOIN)
            for node in nodes:
                node.expect("waiting for node 0 at head:29400")
            for hosts_file in self.folder.glob("hosts-*"):
                hosts_file.write_text("10.78.0.2 head\n")
            self.assertEqual(self.numbers(nodes), [1, 0])
            for host in hosts:
                host.kill()

    def test_a_name_that_never_resolves_is_named(self):
        flags = ["--rdzv-endpoint", "head", "--rdzv-conf", "timeout=1"]
        (node,) = self.start(self.hosts()[:1], *flags, "true")
        self.assertIn("within 1 s: the name head is not known", node.ends_with(1).text)

    def test_a_node_zero_that_nobody_can_reach_says_why(self):
        hosts = self.hosts()
        for address, why in ("localhost", "a loopback address"), ("10.78.0.2", "not an address of"):
            flags = ["--node-rank", 0, "--master-addr", address, "--join-timeout", "2s"]
            (node,) = self.start(hosts[:1], *flags, "true")
            self.assertRegex(node.ends_with(1).text, f"node 1 did not join within 2 s; .*{why}")

    def test_hosts_with_only_link_local_ipv6_and_different_interfaces_meet(self):
        hosts = self.hosts()
        for host, (link, address) in zip(hosts, [("near", "a"), ("far", "b")], strict=True):
            steps = [
                "addr flush dev eth0",
                "link set eth0 down",
                f"link set eth0 name {link} addrgenmode none up",
                f"addr add fe80::{address}/64 dev {link} nodad",
            ]
            run(*host.enter, "sh", "-ec", "; ".join(f"ip {step}" for step in steps))
        (self.folder / "master.py").write_text(
            "import os, socket, sys\n"
            "socket.create_connection((os.environ['MASTER_ADDR'], os.environ['MASTER_PORT']))\n"
            "os.execv(sys.argv[1], sys.argv[1:])\n"
        )
        for spelling in (
            "--node-rank {rank} --master-addr fe80::a%{link}",
            "--rdzv-endpoint [fe80::a%{link}]:1234",
            "--rdzv-endpoint fe80::a",
        ):
            nodes = []
            for rank, link in enumerate(["near", "far"]):
                flags = spelling.format(rank=rank, link=link).split()
                nodes += self.start([hosts[rank]], *flags, "master.py", *JOIN[1:])
            self.assertEqual(self.numbers(nodes), [0, 1])
        for endpoint in "fe80::a%near", "[fe80::a%near]", "[fe80::a%near]:1234":
            (node,) = self.start([hosts[1]], "--rdzv-endpoint", endpoint, "true")
            self.assertIn("is not an interface of this host", node.ends_with(1).text)

    def test_under_c10d_the_host_at_the_endpoint_is_node_zero_whatever_the_numbers(self):
        hosts = self.hosts()
        flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=10.78.0.2"]
        for given in (0, 0), (0, 1), (7, 0):
            nodes = []
            for host, rank in zip(hosts, given, strict=True):
                nodes += self.start([host], *flags, "--node-rank", rank, *JOIN)
            self.assertEqual(self.numbers(nodes), [1, 0])

    def test_under_c10d_a_probe_of_its_port_does_not_make_a_node_the_host(self):
        hosts = self.hosts()
        flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=10.78.0.2", "--node-rank=0", *JOIN]
        (early,) = self.start(hosts[:1], *flags)
        early.expect("waiting for node 0")
        # It ends when the launcher hangs up.
        probe = "exec 3<>/dev/tcp/10.78.0.1/29400; echo GET / >&3; cat <&3 2>&1; true"
        run(*hosts[1].enter, "bash", "-c", probe)
        self.assertEqual(self.numbers([early, *self.start(hosts[1:], *flags)]), [1, 0])

    def test_under_c10d_node_zero_still_hosts_behind_an_alias_or_a_forwarded_address(self):
        hosts = self.hosts()
        (self.folder / "hosts-beta").write_text("10.78.0.1 alias\n")
        chain = "{ type nat hook output priority -100; ip daddr 10.78.0.50 dnat to 10.78.0.1; }"
        for host in hosts:
            run(*host.enter, "nft", f"add table ip nat; add chain ip nat out {chain}")
        for endpoint in "alias", "10.78.0.50":
            flags = ["--rdzv-backend=c10d", "--rdzv-endpoint", endpoint]
            nodes = []
            for rank, host in enumerate(hosts):
                nodes += self.start([host], *flags, "--node-rank", rank, *JOIN)
            self.assertEqual(self.numbers(nodes), [0, 1])

    def test_a_jobsets_pods_take_the_subdomain_from_their_own_names(self):
        nodes = []
        for index in range(2):
            name, address = f"js-workers-0-{index}", f"10.78.0.{index + 1}"
            # The first line is the kubelet's. The second stands for the cluster's DNS.
            known = f"{address}\t{name}.js.default.svc.cluster.local\t{name}\n"
            pod = self.host(name, address, f"{known}10.78.0.1 js-workers-0-0.js")
            env = {"JOB_COMPLETION_INDEX": str(index), "HOSTNAME": name}
            nodes += self.start([pod], *JOIN, env=env)
        self.assertEqual(self.numbers(nodes), [0, 1])

    def test_a_pod_gets_a_rank_for_each_amd_gpu_that_it_was_given(self):
        """The driver's files are made up, after its documentation: two CPUs and eight GPUs."""
        for node in range(10):
            folder = self.folder / f"class/kfd/kfd/topology/nodes/{node}"
            folder.mkdir(parents=True)
            simds, minor = (0, 0) if node < 2 else (1216, 112 + 8 * node)
            (folder / "properties").write_text(
                f"cpu_cores_count 0\nsimd_count {simds}\ndrm_render_minor {minor}\n"
            )
        pod = self.host("pod", "10.78.0.1")
        devices = (
            "mkdir /dev/dri; cd /dev/dri; touch ../null renderD136 renderD144 renderD184 renderD200"
        )
        mounts = "mount --bind class /sys/class; mount -t tmpfs none /dev"
        run(*pod.enter, "sh", "-ec", f"{mounts}; {devices}")
        none = self.launch("-n", "gpu", "true", prefix=pod.enter).ends_with(1)
        self.assertIn("/dev/kfd", none.text)
        run(*pod.enter, "touch", "/dev/kfd")
        for count in "auto", "gpu":
            job = self.launch("-n", count, *shell("echo $LOCAL_WORLD_SIZE"), prefix=pod.enter)
            self.assertEqual(job.ends_with(0).find("] (.*)"), ["3"] * 3)
