"""Reads a GPU's buffer into a GPU and the host, writes it from a GPU, and prints the paths."""

import torch

import roost
from roost import _core
from roost.actor import Actor, endpoint, this_host
from roost.rdma import RDMABuffer


class Owner(Actor):
    @endpoint
    def offer(self):
        self.tensor = torch.tensor([1, 2, 3, 4], dtype=torch.int32).to(roost.local_device()).clone()
        return RDMABuffer(self.tensor)

    @endpoint
    def show(self):
        return self.tensor.cpu().tolist()


if __name__ == "__main__":
    paths, run = [], _core.TransferEngine.run
    _core.TransferEngine.run = lambda *arguments: paths.append(run(*arguments).name)
    owner = this_host().spawn_procs({"gpus": 2}).spawn("owner", Owner).slice(gpus=1)
    buffer = owner.offer.call_one().get()
    on_host = torch.zeros(4, dtype=torch.int32)
    on_gpu = on_host.to(roost.local_device(), copy=True)
    for copy in (on_gpu, on_host):
        buffer.read_into(copy).get()
    buffer.write_from(on_gpu[2:] + 4, offset=8).get()
    print(on_gpu.cpu().tolist(), on_host.tolist(), owner.show.call_one().get())
    print(*paths)
