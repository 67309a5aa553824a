"""Two hosts for mpirun: network namespaces of their own, joined by a virtual cable."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")


class Unavailable(Exception):
    pass


class Hosts:
    def __init__(self, stack):
        self._user = [] if os.geteuid() == 0 else ["--user"]
        self._holders = []
        for index in range(2):
            outer = self.enter(0) if index else []
            fresh = ["--user", "--map-root-user"] if self._user and not index else []
            script = f"import socket; socket.sethostname('host{index}'); print(flush=True); input()"
            holder = subprocess.Popen(
                [*outer, "unshare", *fresh, "--net", "--uts", sys.executable, "-c", script],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
            )  # fmt: skip
            self._holders.append(stack.enter_context(holder))
            if not holder.stdout.readline():
                raise Unavailable(holder.stderr.read())
        self.run(0, f"ip link add name wire type veth peer name wire netns {self._holders[1].pid}")
        for index, address in enumerate(ADDRESSES):
            self.run(index, f"ip address add {address}/24 dev wire")
            self.run(index, "ip link set dev wire mtu 9000 up")
            self.run(index, "ip link set dev lo up")
        # In place of ssh.
        self._agent = Path(stack.enter_context(tempfile.TemporaryDirectory()), "agent")
        second = f"nsenter --target {self._holders[1].pid} --net --uts"
        self._agent.write_text(f'#!/bin/sh\nshift\nexec {second} sh -c "$*"\n')
        self._agent.chmod(0o755)

    def enter(self, host):
        pid = str(self._holders[host].pid)
        return ["nsenter", "--target", pid, "--preserve-credentials", *self._user, "--net", "--uts"]

    def run(self, host, command):
        done = subprocess.run([*self.enter(host), *command.split()], capture_output=True, text=True)
        if done.returncode != 0:
            raise Unavailable(f"{command}: {done.stderr}")

    def limit(self, rate):
        for host in range(2):
            self.run(host, f"tc qdisc replace dev wire root tbf rate {rate} burst 80k latency 1s")

    def mpirun(self, ranks_each, *exported):
        slots = ",".join(f"{address}:{ranks_each}" for address in ADDRESSES)
        return [*self.enter(0), "mpirun", "--allow-run-as-root", "--bind-to", "none",
                "--mca", "plm_rsh_agent", str(self._agent), "--mca", "rtc", "^hwloc",
                "--host", slots, *(word for name in exported for word in ("-x", name)),
                "-n", str(2 * ranks_each)]  # fmt: skip


@contextmanager
def two_hosts():
    """Raises Unavailable where this user may not make namespaces, or a tool is missing."""
    with ExitStack() as stack:
        try:
            hosts = Hosts(stack)
        except FileNotFoundError as error:
            raise Unavailable(str(error)) from None
        yield hosts
