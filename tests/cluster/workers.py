"""`roost host` on the machines of a Network."""

import contextlib

from support import wait_for

PORT = 26600


class Workers(contextlib.ExitStack):
    def __init__(self, network, folder, *flags):
        super().__init__()
        self.network, self._folder, self._flags = network, folder, flags
        token = folder / "token"
        token.write_text("a secret of some length\n")
        token.chmod(0o600)
        (folder / "tmp").mkdir()
        self.env = {"ROOST_TOKEN_FILE": str(token), "TMPDIR": str(folder / "tmp")}
        self.commands = {}

    def __enter__(self):
        self.start(*self.network.machines)
        return self

    def start(self, *machines):
        for machine in machines:
            command = machine.command(
                self._folder, "-m", "roost", "host", *self._flags, env=self.env
            )
            self.commands[machine.name] = self.enter_context(command)
        wait_for(lambda: all(machine.listens(PORT) for machine in machines), "the hosts listen")

    def flag(self, name="name"):
        return "--hosts", ",".join(getattr(machine, name) for machine in self.network.machines)

    def of(self, job, role="trainer", **fields):
        """The machine where that last started."""
        return self.network.named(job.events("proc_started", role=role, **fields)[-1]["host"])

    def assert_idle(self):
        """Nothing is left but the workers, their agents and their templates."""
        for command in self.commands.values():
            wait_for(lambda each=command: all(p.num_threads() <= 2 for p in each.processes()))


def wait_for_step(job, replicas):
    """Until a step from now on has the work of just these replicas."""
    after = len(job.events("step")) + 2
    job.wait_for(
        lambda: any(step["replicas"] == sorted(replicas) for step in job.events("step")[after:]),
        f"replicas {replicas} took a step",
    )
