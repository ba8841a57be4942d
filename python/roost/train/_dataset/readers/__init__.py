"""Reads the documents of a data file as a stream. `documents` chooses the reader for a format."""
