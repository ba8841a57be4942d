"""Makes text from elsewhere safe to show."""

import re

# Control characters but the newline, lone surrogates, and what turns the direction of text round.
_UNSAFE = re.compile("[\x00-\t\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Keeps control characters in a path or a traceback from driving the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
