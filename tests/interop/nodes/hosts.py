"""Hosts made of namespaces, on one bridge."""

import itertools
import re
import subprocess

from launching import BUILD, ENVIRONMENT, LaunchTest

PATH = {"PATH": ENVIRONMENT["PATH"] + ":/usr/sbin:/sbin"}


def run(*command):
    words = [str(word) for word in command]
    return subprocess.run(words, env=PATH, check=True, stdout=subprocess.PIPE, text=True).stdout


class Host:
    """Namespaces on a bridge. All their processes die with the one that holds them."""

    numbers = itertools.count(1)

    def __init__(self, name, address, hosts_file, folder):
        number = next(Host.numbers)
        if number == 1:
            run("ip", "link", "add", "switch", "up", "type", "bridge")
        self.cable = f"cable{number}"
        # OpenMP names a file in /dev/shm by its pid, and aborts if another host is writing that one.
        mounts = f"mount --bind {hosts_file} /etc/hosts && mount -t tmpfs shm /dev/shm"
        script = f"hostname {name} && {mounts} && echo && exec cat"
        unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen([*unshare, "sh", "-c", script], **pipes)
        assert self.holder.stdout.readline() == b"\n"
        spaces = {"net": "net", "uts": "uts", "mount": "mnt", "pid": "pid_for_children"}
        flags = [f"--{flag}=/proc/{self.holder.pid}/ns/{file}" for flag, file in spaces.items()]
        self.enter = ["nsenter", *flags, "env", f"--chdir={folder}"]
        for command in (
            f"ip link add {self.cable} type veth peer name eth0 netns {self.holder.pid}",
            f"ip link set {self.cable} master switch up",
        ):
            run(*command.split())
        set_up = f"ip addr add {address}/24 dev eth0 && ip link set eth0 up && ip link set lo up"
        run(*self.enter, "sh", "-c", set_up)

    def unplug(self):
        """Packets vanish, and neither side is told."""
        run("ip", "link", "set", self.cable, "nomaster")

    def plug_in(self):
        run("ip", "link", "set", self.cable, "master", "switch")

    def filter(self, *rules):
        """Replaces the rules for what comes in from other hosts."""
        chain = "; ".join(["type filter hook input priority 0", "iif lo accept", *rules])
        run(*self.enter, "nft", f"flush ruleset; table inet wall {{ chain in {{ {chain}; }}; }}")

    def block(self, directions, peers="0.0.0.0/0"):
        """Drops what comes "in" from these addresses, or goes "out" to them, beside other rules."""
        rules = {
            "in": f"iif eth0 ip saddr {{ {peers} }}",
            "out": f"oif eth0 ip daddr {{ {peers} }}",
        }
        chains = [
            f"chain {way} {{ type filter hook {way}put priority 0; {rules[way]} counter drop; }};"
            for way in directions
        ]
        run(*self.enter, "nft", f"table ip cut {{ {' '.join(chains)} }}")

    def packets_blocked(self):
        rules = run(*self.enter, "nft", "list table ip cut")
        return sum(map(int, re.findall(r"packets (\d+)", rules)))

    def unblock(self):
        run(*self.enter, "nft", "delete table ip cut")

    def kill(self):
        with self.holder:
            self.holder.kill()

    def remove(self):
        """Unsent bytes keep a dead host on the bridge, where it claims its successor's address."""
        self.kill()
        # The cable may have gone with the host.
        subprocess.run(
            ["ip", "link", "del", self.cable], env=PATH, capture_output=True, check=False
        )


class HostsTest(LaunchTest):
    def make_hosts(self, names=("alpha", "beta"), known_to=("", "")):
        (self.folder / "train").symlink_to(BUILD / "bin/train")
        hosts = []
        for index, (name, known) in enumerate(zip(names, known_to, strict=True)):
            hosts_file = self.folder / f"hosts{index}"
            # As on Debian, a host's own name is a loopback address.
            hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n{known}\n")
            hosts.append(Host(name, f"10.78.0.{index + 1}", hosts_file, self.folder))
            self.addCleanup(hosts[-1].remove)
        return hosts
