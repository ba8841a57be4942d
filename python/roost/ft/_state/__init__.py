"""The state that a replica needs to go on: what is in it, how it is saved and how it is loaded."""
