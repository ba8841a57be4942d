"""Roost reads what torch is built for from its files, which know nothing of the double."""

import roost._common.gpus

roost._common.gpus.platform_of_torch = lambda: "cuda"
