"""Loads pickles that any release may have stored in a checkpoint."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """A pickle names a public class by its private module, which may have moved since."""
        is_public = module.startswith("roost.") and name in sys.modules["roost.ft"].__all__
        is_public &= not module.startswith("roost.torchft")  # It has a DiLoCo of its own.
        return super().find_class("roost.ft" if is_public else module, name)


def loads(pickled: bytes) -> Any:
    return Unpickler(io.BytesIO(pickled)).load()
