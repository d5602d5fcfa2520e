from typing import NamedTuple

import pytest

from tensorkiln.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def tensorkiln(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        return Outcome(exit.value.code, *capsys.readouterr())

    return run
