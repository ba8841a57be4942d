"""Runs a process's side of the job: its actors' threads, its own mailbox, and its main program."""
