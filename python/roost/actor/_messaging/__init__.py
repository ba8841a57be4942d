"""Sends messages to actors and ports, and gives futures for their replies."""
