"""Several hosts on one machine: network namespaces, joined by a bridge that leads nowhere else."""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager

import pytest

OWN_NAMES = 'for file in hosts nsswitch.conf; do mount --bind "$0/$file" "/etc/$file" || exit; done; exec "$@"'


def ip(namespace, *commands):
    subprocess.run(["ip", "-n", namespace, "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Network:
    def __init__(self, folder):
        self.folder, self.switch, self._hosts = folder, f"splitserve-{secrets.token_hex(4)}", []
        (folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")
        self.publish()

    def __enter__(self):
        if shutil.which("ip") is None:
            pytest.skip("needs iproute2, to make network namespaces")
        if (attempt := subprocess.run(["ip", "netns", "add", self.switch], capture_output=True, text=True)).returncode:
            pytest.skip(f"this user may not make network namespaces: {attempt.stderr.strip()}")
        ip(self.switch, "link add switch up type bridge mcast_snooping 0")
        return self

    def __exit__(self, *_):
        for namespace in (*(host.namespace for host in self._hosts), self.switch):
            subprocess.run(["ip", "netns", "delete", namespace], check=True)

    def host(self):
        self._hosts.append(Host(self, len(self._hosts) + 1))
        return self._hosts[-1]

    def publish(self, **names):
        """Sets the addresses of each name, for every command that `Host.command` starts, running ones included."""
        lines = [f"{address} {name}\n" for name, addresses in names.items() for address in addresses]
        (self.folder / "hosts").write_text("".join([f"127.0.0.1 localhost {os.uname().nodename}\n", *lines]))


class Host:
    def __init__(self, network, number):
        self._network, self._port, self.namespace = network, f"port{number}", f"{network.switch}-{number}"
        self.ipv4, self.ipv6 = f"192.0.2.{number}", f"2001:db8::{number}"
        subprocess.run(["ip", "netns", "add", self.namespace], check=True)
        ip(network.switch, f"link add {self._port} up master switch type veth peer eth0 netns {self.namespace}")
        addresses = f"address add {self.ipv4}/24 dev eth0", f"address add {self.ipv6}/64 dev eth0 nodad"
        ip(self.namespace, *addresses, "link set lo up", "link set eth0 up")

    def add_ipv6(self, address):
        ip(self.namespace, f"address add {address}/64 dev eth0 nodad")
        return address

    def command(self, *words):
        """Runs on this host, and knows only the names that the network has published."""
        shell = ["env", "RESOLV_MULTI=on", "sh", "-c", OWN_NAMES, self._network.folder]
        return [str(word) for word in ("ip", "netns", "exec", self.namespace, *shell, *words)]

    @contextmanager
    def entered(self):
        """The sockets, threads and processes that this thread makes meanwhile are on this host."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(f"/var/run/netns/{self.namespace}") as here:
            assert setns(here.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), 0) == 0

    def cut(self):
        """Its packets vanish, and nothing tells either side."""
        ip(self._network.switch, f"link set {self._port} nomaster")

    def mend(self):
        ip(self._network.switch, f"link set {self._port} master switch")
