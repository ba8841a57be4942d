"""Checkpoints: their files, and writing and reading them. Importing these takes a second."""
