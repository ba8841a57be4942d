"""A mesh over two hosts. Both run on this machine; for real ones, see docs/actors/hosts.md."""

import os

from roost.actor import Actor, endpoint, hosts_from_config


class Probe(Actor):
    @endpoint
    def agent(self) -> int:
        return os.getppid()


hosts = hosts_from_config("example")
agents = hosts.spawn_procs({"gpus": 4}).spawn("probes", Probe).agent.call().get()
hosts.shutdown().get()
print(f"{len(agents)} procs on {len(set(agents.values()))} hosts")
