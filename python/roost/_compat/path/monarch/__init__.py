"""What `import monarch` finds under `roost compat`."""

import importlib

from roost._compat import install

install()
actor = importlib.import_module("monarch.actor")
config = importlib.import_module("monarch.config")
configure = config.configure


def __getattr__(name: str) -> object:
    return getattr(importlib.import_module("roost"), name)
