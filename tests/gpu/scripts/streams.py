"""A gradient that one stream has made is collected by another, which is held up."""

import torch

import roost
from roost.ft._collector import Target
from roost.ft._gradients import Gradients
from roost.ft._state.parameters import Parameters

FLOATS = 1 << 20

device = roost.local_device()
model = torch.nn.ParameterList([torch.zeros(FLOATS).to(device)])
vector, maker = torch.zeros(FLOATS).to(device), torch.cuda.Stream()
ones, twos = torch.ones(FLOATS).to(device), torch.full([FLOATS], 2.0).to(device)
collector = Gradients(Parameters({"": model}), {}).collector
collector.begin(Target(vector))
torch.cuda.synchronize()
with torch.cuda.stream(maker):
    model[0].grad = torch.empty_like(ones).copy_(ones)
maker.synchronize()

torch.cuda._sleep(500_000_000)
collector.finish()
with torch.cuda.stream(maker):  # As the next layer's backward pass would.
    later = torch.empty_like(twos).copy_(twos)
maker.synchronize()
print(vector.cpu().unique().tolist())
