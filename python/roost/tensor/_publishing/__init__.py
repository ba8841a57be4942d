"""Hands versions of a model's weights from the procs that train it to those that use it."""
