"""The procs of one replica, and the parallelism between them."""
