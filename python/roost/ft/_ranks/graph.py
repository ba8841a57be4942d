"""What the autograd graph of a loss tells of a program."""

from __future__ import annotations

import re
from typing import Any

import torch

_ALL_TO_ALL = re.compile("all_?to_?all|all2all", re.IGNORECASE)


class Graph:
    def __init__(self, loss: torch.Tensor) -> None:
        self.leaves: dict[int, torch.Tensor] = {}
        self.operations: set[str] = set()
        # Each with whether an odd number of all-to-alls lie between it and the loss.
        seen: set[tuple[Any, bool]] = set()
        queue: list[tuple[Any, bool]] = [(loss.grad_fn, False)]
        here: set[int] = set()
        while queue:
            if (item := queue.pop()) in seen or item[0] is None:
                continue
            seen.add(item)
            node, is_away = item
            if (name := node.name()).endswith("AccumulateGrad"):
                leaf = node.variable
                self.leaves[id(leaf)] = leaf
                here.update([] if is_away else [id(leaf)])
            self.operations.add(name)
            is_away ^= bool(_ALL_TO_ALL.search(name))
            queue += ((following, is_away) for following, _ in node.next_functions)
        self.behind_all_to_all = self.leaves.keys() - here
