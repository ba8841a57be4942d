"""Finds the pages of the manual, and the code and the links in them."""

import re
import shlex
from dataclasses import dataclass

from markdown_it import MarkdownIt

from support import REPOSITORY

PAGES = sorted(
    str(path.relative_to(REPOSITORY))
    for path in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
)


@dataclass(frozen=True)
class Block:
    """A fenced block. CONTRIBUTING.md describes the comments that set its treatment."""

    language: str
    code: str
    treatment: str = "run"
    file: str | None = None


def tokens_of(page):
    return MarkdownIt().enable("table").parse((REPOSITORY / page).read_text())


def inline_tokens_of(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def blocks_of(page):
    blocks, comment = [], ""
    for token in tokens_of(page):
        if token.type == "fence":
            blocks.append(Block(token.info or "text", token.content, *_read_comment(comment)))
        comment = token.content.strip() if token.type == "html_block" else ""
    return blocks


def _read_comment(comment):
    if not comment:
        return "run", None
    found = re.fullmatch(r"<!-- (?:(dry run)|(not run): .+|(file): (\S+)) -->", comment)
    assert found, f"{comment} is not like those that CONTRIBUTING.md describes"
    return found[1] or found[2] or found[3], found[4]


def roost_commands_in(script):
    """The arguments of each `roost` command, also of one that `roost compat` starts."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        command = []
        for word in [*words, ";"]:
            if word.strip("();<>|&"):
                command.append(word)
                continue
            yield from (command[i + 1 :] for i, each in enumerate(command) if each == "roost")
            command = []
