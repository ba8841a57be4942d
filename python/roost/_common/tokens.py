"""Token files. A token is the shared secret with which a job's processes authenticate."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
import warnings
from pathlib import Path

import webencodings

from roost._common.private_files import save_private

_TOKEN_SIZES = range(16, 1025)


def read_token(path: Path) -> bytes:
    with path.open("rb") as file:
        saved = file.read(8 * _TOKEN_SIZES.stop)
        if os.fstat(file.fileno()).st_mode & 0o077:
            warnings.warn(f"other users can read the token; run chmod 600 {path}", stacklevel=4)
    try:
        token: str = webencodings.decode(saved, "utf-8", "strict")[0].strip()
    except UnicodeDecodeError:
        token = ""
    if len(token) not in _TOKEN_SIZES or len(token.splitlines()) != 1:
        raise ValueError(
            f"{path} must hold one line of text, of {_TOKEN_SIZES.start} to {_TOKEN_SIZES[-1]} "
            "characters; `openssl rand -hex 32` prints a good token"
        )
    return token.encode()


def new_token() -> bytes:
    return secrets.token_hex(32).encode()


def write_token(path: Path) -> None:
    save_private(path, new_token() + b"\n")


def default_token_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "roost", "token")


def user_token_file() -> Path:
    """Returns the file that ROOST_TOKEN_FILE names, or else the user's own, made at first use."""
    if named := os.environ.get("ROOST_TOKEN_FILE"):
        return Path(named)
    path = default_token_file()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
            draft.write(new_token() + b"\n")
            with contextlib.suppress(FileExistsError):  # Another process has made it first.
                os.link(draft.name, path)
    return path


def user_token() -> bytes:
    return read_token(user_token_file())
