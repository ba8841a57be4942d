"""The shell and Python blocks of each page work as they stand."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from pages import PAGES, blocks_of, roost_commands_in

from roost.cli._main import commands
from support import REPOSITORY, Command

RUN_BASH = "import os, sys; os.execvp('bash', ['bash', '-eo', 'pipefail', '-c', sys.argv[1]])"
LANGUAGES = {"sh", "python", "text", "toml", "yaml", "json", "cpp"}


def pages_with(*treatments):
    return [
        page
        for page in PAGES
        if any(
            block.language in ("sh", "python") and block.treatment in treatments
            for block in blocks_of(page)
        )
    ]


def code_of(page, language, treatment):
    wanted = (language, treatment)
    return [each.code for each in blocks_of(page) if (each.language, each.treatment) == wanted]


@pytest.fixture
def folder(page, tmp_path, monkeypatch):
    """A reader's folder and home, with the files that the page shows or takes for granted."""
    text = (REPOSITORY / "LICENSE").read_text()
    script = (REPOSITORY / "examples/regression.py").read_text()
    files = {
        "notes.txt": text,
        "reviews.csv": "review\nA fine film.\n",
        "wikitext/train.txt": text,
        "wikitext/valid.txt": text,
        "posts/2024/a.jsonl": '{"text": "A post."}\n',
        "my_train.py": script,
        "train.py": script,
    }
    files |= {block.file: block.code for block in blocks_of(page) if block.file}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")

    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("XDG_", "SLURM_", "KUBE"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GPU_PLATFORM", "none")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return tmp_path


def parse(arguments):
    name, *rest = arguments
    commands.commands[name].make_context(name, rest).close()


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_well_formed(page, folder):
    for block in blocks_of(page):
        assert block.language in LANGUAGES  # One such as "bash" would go untested.
        if block.language == "python":
            compile(block.code, page, "exec")
        elif block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
            for arguments in roost_commands_in(block.code):
                parse(arguments)


def test_a_wrong_flag_is_noticed_wherever_the_command_stands():
    script = "cd a && A=1 roost compat -- roost run --replica 2 \\\n  a.py &  # roost nothing"
    outer, inner = roost_commands_in(script)
    parse(outer)
    with pytest.raises(click.NoSuchOption):
        parse(inner)


@pytest.mark.parametrize("page", pages_with("run"))
def test_the_code_runs_and_prints_what_its_comments_say(page, folder):
    for script in code_of(page, "sh", "run"):
        with Command(folder, "-c", RUN_BASH, script) as command:
            command.finish()
    if program := "\n".join(code_of(page, "python", "run")):
        (folder / "page.py").write_text(program)
        with Command(folder, "page.py") as command:
            printed = command.finish().stdout.splitlines()
        if promised := re.findall(r"print\(.*\)  # (.*)", program):
            assert printed == promised


@pytest.mark.parametrize("page", pages_with("dry run"))
def test_a_dry_run_accepts_the_job(page, folder, capsys):
    """They run in this process, since each would otherwise import torch and transformers anew."""
    for script in code_of(page, "sh", "dry run"):
        jobs = [each for each in roost_commands_in(script) if each[0] in ("train", "run")]
        assert jobs
        for name, *arguments in jobs:
            assert not commands.main([name, "--dry-run", *arguments], standalone_mode=False)
            assert capsys.readouterr().out
    for program in code_of(page, "python", "dry run"):
        before_launch = re.split(r"^.*job\.state\(\)", program, flags=re.MULTILINE)
        assert len(before_launch) > 1
        names = {}
        exec(before_launch[0], names)
        assert names["job"].describe()
