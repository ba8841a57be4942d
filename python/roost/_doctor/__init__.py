"""The checks of `roost doctor`."""
