"""Follows the pages that teach, as a reader would.

A block marked `file=NAME` is saved under that name. In a `console` block each line that starts with `$ ` is run, and
must print the lines under it, where `...` stands for any text.
"""

import doctest
import os
import re
import shlex
import subprocess
import sys

import pytest

from docs.pages import PAGES, tokens

COMMANDS = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; tensorkiln() {{ python -m tensorkiln "$@"; }}; '


def check_command(command, shown, folder):
    environment = os.environ | {"COLUMNS": "120", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(COMMANDS + command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"$ {command}\n{done.stdout}{done.stderr}"
    matches = doctest.OutputChecker().check_output(shown, done.stdout, doctest.ELLIPSIS)
    assert matches, f"$ {command}\nThe page shows:\n{shown}\nIt printed:\n{done.stdout}"


@pytest.mark.skipif(sys.platform != "linux", reason="the pages are written for Linux")
@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda x: x.name)
def test_the_commands_print_what_the_page_shows(page, tmp_path):
    for block in (token for token in tokens(page) if token.type == "fence"):
        if name := block.info.partition(" file=")[2]:
            (tmp_path / name).write_text(block.content)
        elif block.info == "console":
            before, *sessions = re.split(r"^\$ ", block.content, flags=re.MULTILINE)
            assert not before
            for session in sessions:
                check_command(*session.split("\n", 1), tmp_path)
