import os
from concurrent.futures import ThreadPoolExecutor

from tensorkiln.toolchain.cache import Cache, key_of


def test_a_key_depends_on_where_its_parts_end():
    assert key_of("ab", "c") != key_of("a", "bc")


def test_the_size_is_bounded(tmp_path):
    cache = Cache(tmp_path, limit_bytes=1 << 20)
    for number in range(500):
        cache.put(key_of(str(number)), bytes(5000))
    assert 1 << 19 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 1 << 20


def test_the_least_recently_used_entry_goes_first(tmp_path):
    cache = Cache(tmp_path, limit_bytes=64 * 2 * 4096)
    first, second, third = "100", "200", "300"  # in one shard, which holds two
    for age, key in enumerate((first, second)):
        cache.put(key, b"x")
        os.utime(tmp_path / "00" / key, (age, age))
    cache.get(first)
    cache.put(third, b"x")
    assert [cache.get(key) for key in (first, second, third)] == [b"x", None, b"x"]


def test_readers_never_see_part_of_an_entry(tmp_path):
    key, content = key_of("shared"), os.urandom(1 << 18)

    def write_and_read(_):
        Cache(tmp_path).put(key, content)
        return Cache(tmp_path).get(key)

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(write_and_read, range(40))) == {content}
