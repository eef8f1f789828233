import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nearfab.toolchain import engine_cache

KEY = "ab" * 16
KILLED_WHILE_STORING = """
import os, pathlib, sys
from nearfab.toolchain import engine_cache
def files():
    yield pathlib.Path(sys.argv[2])
    os.kill(os.getpid(), 9)
with engine_cache.entry(sys.argv[1]) as entry:
    entry.store(files(), {})
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("NEARFAB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "top.bin").write_bytes(random.Random(0).randbytes(1000))
    return tmp_path / "top.bin"


def test_a_damaged_entry_is_missing_or_still_right(file):
    with engine_cache.entry(KEY) as entry:
        entry.store([file], {"mhz": 48})
        whole, right = entry.path.read_bytes(), entry.read()
        assert right == engine_cache.Stored({"top.bin": file.read_bytes()}, {"mhz": 48})
        for at in range(0, len(whole), 5):
            flipped = whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
            for damaged in (flipped, whole[:at]):
                entry.path.write_bytes(damaged)
                assert entry.read() in (None, right)


def test_a_killed_process_leaves_no_entry_and_no_lock(file):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_STORING, KEY, file]).returncode == -9
    with engine_cache.entry(KEY) as entry:
        assert entry.read() is None
        entry.store([file], {})
        assert entry.read() and not list(entry.path.parent.glob("*.draft"))


def test_of_several_that_want_one_engine_only_one_builds_it(file):
    def builds(_):
        with engine_cache.entry(KEY) as entry:
            if missing := entry.read() is None:
                entry.store([file], {})
            return missing

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(builds, range(4))) == 1


def test_the_least_recently_used_engines_make_room(file, monkeypatch):
    monkeypatch.setattr(engine_cache, "MAX_BYTES", 3000)
    entries = []
    for age, key in enumerate("abc"):
        with engine_cache.entry(key * 32) as entry:
            entry.store([file], {})
            os.utime(entry.path, (age, age))
            entries.append(entry)
        assert entries[0].read()
    assert [bool(entry.read()) for entry in entries] == [True, False, True]


def test_a_cache_that_cannot_be_written_is_only_empty(file, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "engines").touch()
    with engine_cache.entry(KEY) as entry:
        entry.store([file], {})
        assert entry.read() is None
