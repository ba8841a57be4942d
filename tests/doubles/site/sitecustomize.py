"""Roost reads what torch is built for from its files, which know nothing of the double."""

import roost._gpus

roost._gpus.platform_of_torch = lambda: "cuda"
