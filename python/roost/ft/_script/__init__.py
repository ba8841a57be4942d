"""Looks at the user's running script: its variables, its objects and its source."""
