"""Several hosts on this machine, each with its own network, name, /etc/hosts and processes. It needs root.

They reach only each other. All of a host ends with its first process, so nothing is left, even after a kill.
"""

import subprocess

import psutil

from support import commands

ADDRESSES = {"head": "10.77.0.1", "node0": "10.77.0.2", "node1": "10.77.0.3"}


class Host:
    def __init__(self, name, folder, head=None):
        """The `head` holds the switch. As on Ubuntu, a host's own name leads to 127.0.1.1."""
        self.name, self._folder, self._head = name, folder, head
        entries = ADDRESSES | {name: "127.0.1.1", "localhost": "127.0.0.1"}
        (folder / f"{name}.hosts").write_text("".join(f"{address} {host}\n" for host, address in entries.items()))
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")  # there is no DNS
        self.boot()

    def boot(self):
        mounts = f"mount --bind {self.name}.hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf"
        script = f"hostname {self.name} && {mounts} && ip link set lo up && echo up && read"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount-proc", "--pid", "--fork", "bash", "-c", script],
            cwd=self._folder,
            stdin=subprocess.PIPE,  # `read` returns when this process is gone
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n", "This needs root, and the right to create namespaces."
        (self._first,) = psutil.Process(self._holder.pid).children()
        if self._head is None:
            self._ip("link add eth0 type bridge")
        else:
            self._head._ip(f"link add {self.name} type veth peer name eth0 netns {self._first.pid}")
            self._head._ip(f"link set {self.name} master eth0 up")
        address = ADDRESSES[self.name]
        self._ip(f"link set eth0 address 02:00:00:00:00:0{address[-1]} up")  # the same after a reboot
        self._ip(f"address add {address}/24 dev eth0")

    def _ip(self, line):
        subprocess.run(["nsenter", f"--target={self._first.pid}", "--net", "ip", *line.split()], check=True)

    def start(self, *words, cwd=commands.ROOT, stdout=subprocess.PIPE, **variables):
        """Return the process of a command on this host."""
        environment = commands.environment(**variables)
        del environment["GLOO_SOCKET_IFNAME"]  # finding it is under test
        entry = ["nsenter", f"--target={self._first.pid}", "--net", "--uts", "--mount", "--pid", "env", "-C", cwd]
        return subprocess.Popen(
            list(map(str, [*entry, *words])),
            env=environment,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.STDOUT,
        )

    def cut_power(self):
        """The cable goes first, so that no peer hears a connection close."""
        if self._holder.poll() is None:
            if self._head is not None:
                self._head._ip(f"link delete {self.name}")
            self._holder.communicate()
