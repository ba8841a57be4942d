"""Runs a training job on the actor API: its processes, their restarts, and its run folder.

Nothing here imports torch, so the controller and the supervising procs stay small and quick.
"""
