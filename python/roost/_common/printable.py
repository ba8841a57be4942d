"""Makes text from elsewhere safe to show."""

import re

# Control characters other than the newline, lone surrogates, and bidirectional overrides.
_UNSAFE = re.compile("[\x00-\t\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escapes control characters, so that a path or a traceback cannot drive the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
