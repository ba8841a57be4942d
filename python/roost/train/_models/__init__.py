"""The model: where it comes from, how a trainer builds it, and how much memory it needs."""
