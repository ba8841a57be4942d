"""Turns values, and the code of scripts, into the bodies of messages and back."""
