"""Refuses a script that would give a wrong result, before that result is saved."""
