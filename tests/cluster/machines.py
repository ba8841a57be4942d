"""Machines on a switch that can lose their packets. For tests that run under network.sh.

    with Network(3) as network:
        first, second, third = network.machines
        with first.command(tmp_path, "-m", "roost", "host"), network.cut(first, second):
            ...

The machines share the files and the process ids, so a test can read and signal everything.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
from pathlib import Path

from support import PATIENCE, Command

_HOSTS_FILE = Path("/etc/hosts")
_CONTROLLER_NUMBER = 254
_setns = ctypes.CDLL(None, use_errno=True).setns

# Neighbours stay known whatever is cut. Otherwise senders would be told "no route to host".
_SWITCH_RULES = """
flush ruleset
table bridge faults {
  chain forward {
    type filter hook forward priority 0
    ether type arp accept
    icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept
    %s
  }
}
"""


class _Namespaces:
    """The test's own, or new ones that an idle process keeps open."""

    def __init__(self, *, own=False):
        self._holder = None
        if not own:
            self._holder = subprocess.Popen(
                ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", "echo; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            assert self._holder.stdout.readline()
        self.pid = os.getpid() if own else self._holder.pid

    def enter(self):
        """Moves the calling process there: pass it as `preexec_fn` to Popen, Command or Job."""
        if self._holder is None:
            return
        folder = Path.cwd()
        for kind in ("net", "uts", "ipc", "mnt"):
            with Path(f"/proc/{self.pid}/ns/{kind}").open("rb") as namespace:
                if _setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
        os.chdir(folder if folder.exists() else "/")

    def run(self, *command, input=None):
        """Runs a program there to its end, and returns what it printed."""
        ended = subprocess.run(
            list(map(str, command)),
            input=input,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            preexec_fn=self.enter,
        )
        assert ended.returncode == 0, f"{command}: {ended.stdout}{ended.stderr}"
        return ended.stdout

    def _ip(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(lines))

    def _release(self):
        if self._holder is not None:
            self._holder.kill()
            self._holder.communicate()


class Machine(_Namespaces):
    """Its interface is eth0. `name` stands for its IPv4 address, and `name6` for its IPv6 one."""

    def __init__(self, name, number, switch):
        super().__init__(own=number == _CONTROLLER_NUMBER)
        self.name, self.name6 = name, f"{name}-v6"
        self.ipv4, self.ipv6 = f"10.77.0.{number}", f"fd77::{number}"
        self.port = f"port{number}"
        switch._ip(
            f"link add {self.port} type veth peer name eth0 netns {self.pid}",
            f"link set {self.port} master switch up",
        )
        self._ip(
            "link set lo up",
            f"address add {self.ipv4}/24 dev eth0",
            f"address add {self.ipv6}/64 dev eth0 nodad",
            "link set eth0 up",
        )
        if self._holder is not None:
            # The /sys that it inherits shows the controller's interfaces, and cannot be mounted on.
            mounts = "umount -l /sys && mount -t sysfs sysfs /sys && mount -t tmpfs tmpfs /dev/shm"
            self.run("sh", "-c", f"hostname {name} && {mounts}")

    def __repr__(self):
        return self.name

    def command(self, folder, *arguments, **options):
        """A `support.Command` on this machine."""
        return Command(folder, *arguments, preexec_fn=self.enter, **options)

    def hide(self, folder):
        """Gives this machine an empty folder of its own in place of that one, which must exist."""
        assert self._holder is not None, "the controller sees the real files"
        self.run("mount", "-t", "tmpfs", "tmpfs", folder)

    def name_itself_as_debian_does(self, folder):
        """To this machine alone, its name then leads to loopback."""
        names = _HOSTS_FILE.read_text().replace(f"{self.ipv4} ", "127.0.1.1 ")
        (own := folder / f"hosts-of-{self.name}").write_text(names)
        self.run("mount", "--bind", own, _HOSTS_FILE)

    def path(self, path):
        """Where the test finds what this machine has at that absolute path."""
        return Path(f"/proc/{self.pid}/root{path}")

    def listens(self, port):
        return bool(self.run("ss", "-Hltn", f"sport = :{port}"))

    def reset_connections(self, peer=None):
        """Aborts its TCP connections to one machine, or to all others. Returns their number."""
        ipv4, ipv6 = (peer.ipv4, f"[{peer.ipv6}]") if peer else ("10.77.0.0/24", "[fd77::/64]")
        others = f"( dst {ipv4} or dst {ipv6} ) and not dst {self.ipv4} and not dst [{self.ipv6}]"
        return len(self.run("ss", "-HKtn", "state", "established", others).splitlines())

    def throttle(self, megabits):
        """Limits what it sends in a second."""
        limit = ("rate", f"{megabits}mbit", "burst", "1mb", "latency", "50ms")
        self.run("tc", "qdisc", "add", "dev", "eth0", "root", "tbf", *limit)

    def kill_processes(self):
        """Ends all that runs on this machine. After a `cut`, that is a loss of power."""
        assert self._holder is not None, "the test itself runs there"
        name = Path(f"/proc/{self.pid}/ns/uts").readlink()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if int(process.name) != self.pid and (process / "ns/uts").readlink() == name:
                    os.kill(int(process.name), signal.SIGKILL)


class Fault(contextlib.AbstractContextManager):
    """Holds from the moment it is made until `mend()`, or the end of a `with`."""

    def __init__(self, network, rules):
        self._network, self.rules = network, rules

    def mend(self):
        self._network._set_faults([fault for fault in self._network._faults if fault is not self])

    def __exit__(self, *exception):
        self.mend()


class Network(contextlib.AbstractContextManager):
    """`machines`, named m0, m1 and so on, and the `controller`, where the test itself runs.

    Packets are dropped on the switch, so neither end is told.
    """

    def __init__(self, count):
        assert os.environ.get("ROOST_TEST_NETWORK"), "run this under tests/cluster/network.sh"
        self._faults = []
        self._names_before = _HOSTS_FILE.read_text()
        self._switch = _Namespaces()
        self._switch._ip("link add switch type bridge mcast_snooping 0", "link set switch up")
        self.controller = Machine("controller", _CONTROLLER_NUMBER, self._switch)
        self.machines = [Machine(f"m{n}", n + 1, self._switch) for n in range(count)]
        names = (f"{m.ipv4} {m.name}\n{m.ipv6} {m.name6}\n" for m in self._everyone)
        _HOSTS_FILE.write_text("127.0.0.1 localhost\n::1 localhost\n" + "".join(names))

    @property
    def _everyone(self):
        return [self.controller, *self.machines]

    def named(self, hostname):
        return next(machine for machine in self._everyone if machine.name == hostname)

    def cut(self, one, other=None):
        """Nothing passes between the two, or between `one` and all the rest."""
        return self._add(_path(one, other) + "drop", _path(other, one) + "drop")

    def cut_one_way(self, source=None, target=None):
        """Nothing passes from `source` to `target`. None stands for every machine."""
        return self._add(_path(source, target) + "drop")

    def split(self, side):
        """The machines in `side` reach each other, and so do the rest, but nothing crosses."""
        rest = [machine for machine in self._everyone if machine not in side]
        pairs = [(a, b) for a in side for b in rest] + [(b, a) for a in side for b in rest]
        return self._add(*(_path(a, b) + "drop" for a, b in pairs))

    def firewall(self, machine, *open_ports, source=None):
        """No connection to that machine can be opened, except at those ports."""
        closed = "".join(f"tcp dport != {port} " for port in open_ports)
        return self._add(f"{_path(source, machine)}{closed}tcp flags & (syn | ack) == syn drop")

    def lose(self, share, source=None, target=None):
        """Drops that share of the packets, at random."""
        for machine in self._everyone:
            # Or up to 64 KiB would cross the switch, and be lost or spared, as one packet.
            machine._ip("link set eth0 gso_max_segs 1")
        chance = f"numgen random mod 10000 < {round(share * 10000)} "
        return self._add(_path(source, target) + chance + "drop")

    def dropped(self):
        """How many packets were dropped since a fault was last made or mended."""
        words = self._switch.run("nft", "list", "ruleset").split()
        return sum(int(words[n + 1]) for n, word in enumerate(words) if word == "packets")

    def mend(self):
        self._set_faults([])

    def _add(self, *rules):
        fault = Fault(self, rules)
        self._set_faults([*self._faults, fault])
        return fault

    def _set_faults(self, faults):
        self._faults = faults
        rules = "\n".join(rule for fault in faults for rule in fault.rules)
        counted = rules.replace("drop", "counter drop")
        self._switch.run("nft", "-f", "-", input=_SWITCH_RULES % counted)

    def __exit__(self, *exception):
        self.controller._ip("link delete eth0")
        for machine in self.machines:
            machine.kill_processes()
            machine._release()
        self._switch._release()
        _HOSTS_FILE.write_text(self._names_before)


def _path(source, target):
    ends = {"iifname": source, "oifname": target}
    return "".join(f"{end} {machine.port} " for end, machine in ends.items() if machine)
