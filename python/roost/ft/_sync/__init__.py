"""The ways in which replicas agree on an update: at every step, or by DiLoCo."""
