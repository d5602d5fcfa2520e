from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkiln import InputError
from tensorkiln.compiler.records import Scope, default_file, read_choices, recorded_choices, update_choices
from tensorkiln.core.target import AVX2, host

HERE = Scope("Some CPU", "avx2", False)
LINE = '{"version": 1, "cpu": "Some CPU", "tier": "avx2", "strict_math": false, "kernel": "a", "choice": "rows x=1"}'


@pytest.fixture
def file(tmp_path):
    return tmp_path / "records.jsonl"


def test_the_format_is_as_documented(file):
    update_choices(file, HERE, {"a": "rows x=1"})
    assert file.read_text() == LINE + "\n"


@pytest.mark.parametrize("difference", [{"cpu": "Another"}, {"tier": "sse2"}, {"strict_math": True}])
def test_an_update_touches_only_its_own_records(file, difference):
    elsewhere = HERE._replace(**difference)
    update_choices(file, elsewhere, {"a": "theirs"})
    update_choices(file, HERE, {"a": "one", "b": "two", "c": "three"})
    update_choices(file, HERE, {"a": None, "b": "new"})
    assert read_choices(file, HERE) == {"b": "new", "c": "three"}
    assert read_choices(file, elsewhere) == {"a": "theirs"}


@pytest.mark.parametrize("joint", ["\n", "\r\n\r\n", "", "\n\ufeff", " \n\t\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_merge_by_concatenation_and_the_last_wins(file, joint, encoding):
    file.write_bytes(joint.join([LINE, LINE.replace('"a"', '"b"'), LINE.replace("x=1", "x=2")]).encode(encoding))
    assert read_choices(file, HERE) == {"a": "rows x=2", "b": "rows x=1"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-9], "not a tuning record"),
        ("[1]", "no version"),
        ('{"version": 2}', "version 2.*upgrade"),
        (LINE.replace('"a"', "7"), "needs 'kernel'"),
    ],
)
def test_a_bad_line_is_named_and_never_overwritten(file, line, message):
    file.write_text(text := f"{LINE}\n\n{line}\n")
    with pytest.raises(InputError, match=rf"records\.jsonl, line 3: .*{message}"):
        update_choices(file, HERE, {"b": "new"})
    assert file.read_text() == text


def test_writers_at_once_lose_nothing(file):
    wanted = {str(number): "choice" for number in range(24)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: update_choices(file, HERE, {key: "choice"}), wanted))
    assert read_choices(file, HERE) == wanted
    assert list(file.parent.iterdir()) == [file]


def test_only_a_regular_file_is_replaced(tmp_path):
    with pytest.raises(InputError, match="not a regular file"):
        update_choices(tmp_path, HERE, {})


def test_the_default_file_is_optional_and_serves_only_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "new"))
    assert recorded_choices(None, host(), False) == {}
    with pytest.raises(InputError, match="cannot read"):
        recorded_choices(default_file(), host(), False)
    for target in (host(), AVX2):
        update_choices(default_file(), Scope.here(target, False), {"a": "one"})
    assert recorded_choices(None, host(), False) == recorded_choices(default_file(), AVX2, False) == {"a": "one"}
    assert recorded_choices(None, AVX2, False) == recorded_choices(None, host(), True) == {}
