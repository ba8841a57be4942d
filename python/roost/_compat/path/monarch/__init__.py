"""What `import monarch` finds under `roost compat`."""

import importlib

from roost._compat import install
from roost._compat._monarch import PUBLIC

install()
actor = importlib.import_module("monarch.actor")
config = importlib.import_module("monarch.config")
globals().update(PUBLIC["roost"])


def __getattr__(name: str) -> object:
    if name in ("job", "rdma", "spmd"):  # Roost's own may be there, without Monarch's names.
        return importlib.import_module(f"monarch.{name}")
    return getattr(importlib.import_module("roost"), name)
