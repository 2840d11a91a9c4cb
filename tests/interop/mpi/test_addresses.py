"""Ranks on hosts whose names come late or move, or which have only link-local IPv6."""

import socket

from jobs import HYDRA, PATIENCE, PCOORD, UNSHARE, JobCase, addresses_of


class AddressCase(JobCase):
    @classmethod
    def setUpClass(cls):
        cls.program = cls.build()

    def rank(self, rank, host, *steps, **variables):
        job = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": 29500, "PCOORD_LOG": "info"}
        return self.start(*host, self.program, *steps, **job | variables)


class Names(AddressCase):
    def setUp(self):
        super().setUp()
        self.hosts = self.folder / "hosts"
        self.hosts.write_text("")
        (self.folder / "nsswitch.conf").write_text("hosts: files\n")
        script = 'for f in hosts nsswitch.conf; do mount --bind $f /etc/$f; done; exec "$@"'
        self.host = *UNSHARE, "--mount", "sh", "-ec", script, "-"

    def rank(self, rank, *steps):
        return super().rank(rank, self.host, *steps, MASTER_ADDR="train-0.train")

    def test_rank_0_serves_before_its_name_exists(self):
        host, guest = self.rank(0, "join", "report"), self.rank(1, "try-join=300", "join", "report")
        host.await_text("serves the job's store")
        self.assertRegex(guest.await_text("UNREACHABLE"), "train-0.train is not known")
        guest.await_text("the launcher is")
        self.hosts.write_text("127.0.0.1 train-0.train\n")
        self.joined([host, guest], "env", 2)

    def test_a_name_that_moves_is_followed(self):
        self.hosts.write_text("::1 train-0.train\n")
        self.rank(1, "join=300").fails(r"train-0.train: .*nothing is listening on \[::1\]")
        with socket.create_server(("::1", 29500), family=socket.AF_INET6) as old:
            old.settimeout(PATIENCE)
            guest = self.rank(1, "join", "report")
            old.accept()[0].close()
        self.hosts.write_text("127.0.0.1 train-0.train\n")
        host = super().rank(0, (), "join", "report", MASTER_ADDR="127.0.0.1")
        self.joined([host, guest], "env", 2)


class LinkLocal(AddressCase):
    STEPS = "join", "report", "bus"

    def setUp(self):
        super().setUp()
        self.near, self.far = self.linked_hosts()

    def meet(self, launcher, *commands):
        reports = self.joined(list(commands), launcher, 2)
        self.assertEqual(addresses_of(*commands), ["fe80::a", "fe80::b"])
        return reports

    def test_master_addr_has_each_host_s_own_zone_or_none(self):
        for near, far in ("%near", "%far"), ("%20", "%30"), ("", ""):
            with self.subTest(near):
                host = self.rank(0, self.near, *self.STEPS, MASTER_ADDR=f"fe80::a{near}")
                guest = self.rank(1, self.far, *self.STEPS, MASTER_ADDR=f"fe80::a{far}")
                self.assertEqual(self.server(self.meet("env", host, guest))["bound"], "fe80::a")
        wrong = self.rank(1, self.far, "join", MASTER_ADDR="fe80::a%near")
        wrong.fails("INVALID", "MASTER_ADDR.*zone.*not an interface")

    def test_an_address_may_be_on_several_links(self):
        self.start(*self.near, "ip", "addr", "add", "fe80::a/64", "dev", "dead", "nodad").succeeds()
        for zone, bound in ("%near", "fe80::a"), ("", "::"):
            host = self.rank(0, self.near, *self.STEPS, MASTER_ADDR=f"fe80::a{zone}")
            guest = self.rank(1, self.far, *self.STEPS, MASTER_ADDR="fe80::a%far")
            self.assertEqual(self.server(self.meet("env", host, guest))["bound"], bound)

    def test_an_outside_store_has_each_host_s_own_zone(self):
        self.start(*self.near, PCOORD, "serve", "[fe80::a%near]:29400").await_text("29400")
        ranks = []
        for rank, host, zone in (0, self.near, "near"), (1, self.far, "far"):
            steps = f"store=[fe80::a%{zone}]:29400", *self.STEPS
            ranks.append(self.rank(rank, host, *steps, MASTER_ADDR=f"fe80::a%{zone}"))
        self.meet("env", *ranks)

    def test_an_address_that_pmi_carries_is_tried_on_each_link(self):
        rank = self.program, *self.STEPS
        hosts = "-launcher", "fork", "-hosts", "a,b"
        words = *hosts, "-n", 1, *self.near, *rank, ":", "-n", 1, *self.far, *rank
        for choice in "", "fe80::a%near,fe80::b%30":
            with self.subTest(choice):
                job = self.start(*HYDRA, *words, PCOORD_LOG="info", PCOORD_INTERFACE=choice)
                self.meet("hydra", job)
