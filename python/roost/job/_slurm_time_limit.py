"""The launcher imports this name from here."""

from roost.job.slurm._time_limit import TimeLimit as TimeLimit
