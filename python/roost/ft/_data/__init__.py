"""Decides which shares come next, and loads their batches."""
