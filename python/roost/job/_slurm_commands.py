"""The launcher imports this name from here."""

from roost.job.slurm._commands import own_allocation as own_allocation
