"""Brings a run's code and files to the hosts that need them."""
