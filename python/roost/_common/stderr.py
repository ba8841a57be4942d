"""Messages for the user from any of Roost's processes."""

import sys

from roost._common.printable import printable


def warn(text: str) -> None:
    """Prints a line on the standard error, which says that it comes from Roost."""
    print(f"roost: {printable(text)}", file=sys.stderr, flush=True)
