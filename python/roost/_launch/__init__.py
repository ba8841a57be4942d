"""Runs a training job on the actor API. `launcher.py` is the way in.

Nothing here imports torch, so the controller and the supervising procs stay small and quick.
"""
