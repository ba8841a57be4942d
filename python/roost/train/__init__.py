"""What `roost train` does. It has no Python interface of its own: it is a user of `roost.ft`."""
