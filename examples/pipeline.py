"""Two stages joined by a reference and a channel. A slow stage holds up the one before it."""

from roost.actor import Actor, Channel, Port, current_rank, endpoint, this_host


class Squarer(Actor):
    def __init__(self, results: Port[int]) -> None:
        self.results = results

    @endpoint
    def square(self, number: int) -> None:
        self.results.send(number * number)


class Producer(Actor):
    @endpoint
    def produce(self, squarers: Squarer, limit: int) -> None:
        me = current_rank()
        partner = squarers.slice(**me)
        for number in range(me.rank, limit, me.size("replica")):
            partner.square.broadcast(number)


procs = this_host().spawn_procs({"gpus": 4}).split(gpus=("stage", "replica"), stage=2)
port, receiver = Channel[int].open()
squarers = procs.slice(stage=1).spawn("squarers", Squarer, port)
procs.slice(stage=0).spawn("producers", Producer).produce.broadcast(squarers, 10)
print("sum of squares:", sum(receiver.recv().get() for _ in range(10)))
