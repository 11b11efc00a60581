"""Whatever happens to the disk cache costs a recompile and nothing else."""

import concurrent.futures
import os
import subprocess
import sys
from unittest import mock

import pytest

from patchfold.devices import disk_cache

PROGRAM = "import numpy, patchfold; print(patchfold.im2col(numpy.arange(3), 2).tolist())"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHFOLD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def builds(key, content=b"code"):
    """Whether the entry had to be built."""
    build = mock.Mock(return_value=content)
    assert disk_cache.compiled(key, build) == content
    return build.called


def test_an_entry_is_built_once_for_each_key(folder):
    assert [builds(("a",)), builds(("a",)), builds(("b",), b"other")] == [True, False, True]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"X"])
def test_a_damaged_entry_is_rebuilt_and_replaced(folder, damage):
    builds(("a",))
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [builds(("a",)), builds(("a",))] == [True, False]


def test_an_entry_under_another_name_is_ignored(folder):
    builds(("a",), b"first"), builds(("b",), b"second")
    one, other = folder.iterdir()
    contents = one.read_bytes(), other.read_bytes()
    one.write_bytes(contents[1]), other.write_bytes(contents[0])
    assert builds(("a",), b"first")


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert [builds(("a",)), builds(("a",))] == [True, True]


@pytest.mark.parametrize("failing", ["pathlib.Path.touch", "pathlib.Path.replace"])
def test_a_read_only_folder_is_still_read(folder, failing):
    builds(("a",))
    with mock.patch(failing, side_effect=PermissionError):  # Permission bits do not stop root.
        assert [builds(("a",)), builds(("b",))] == [False, True]
    assert len(list(folder.iterdir())) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="has no permission bits")
@pytest.mark.parametrize(("umask", "others"), [(0o022, 0o055), (0o000, 0o055), (0o077, 0)])
def test_others_may_read_if_the_umask_allows_but_never_write(folder, monkeypatch, umask, others):
    monkeypatch.setenv("PATCHFOLD_CACHE_DIR", str(folder / "inner"))
    previous = os.umask(umask)
    try:
        builds(("a",))
    finally:
        os.umask(previous)
    paths = [folder, folder / "inner", *folder.glob("inner/*")]
    assert [path.stat().st_mode & 0o077 for path in paths] == [others, others, others & 0o044]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name, value in {"HOME": tmp_path, "USERPROFILE": tmp_path, "PATCHFOLD_CACHE_DIR": "~/k"}.items():
        monkeypatch.setenv(name, str(value))
    builds(("a",))
    assert len(list(tmp_path.glob("k/*.kernel"))) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="has no passwd file")
@pytest.mark.parametrize("chosen", ["", "~/k"])
def test_a_user_without_a_home_folder_has_no_cache(tmp_path, monkeypatch, chosen):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATCHFOLD_CACHE_DIR", chosen)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with mock.patch("pwd.getpwuid", side_effect=KeyError):
        assert [builds(("a",)), builds(("a",))] == [True, True]
    assert list(tmp_path.iterdir()) == []


def test_pruning_keeps_the_newest(folder):
    builds(("old",))
    os.utime(next(folder.iterdir()), (0, 0))
    builds(("new",))
    disk_cache.prune(folder, kept=1)
    assert [builds(("new",)), builds(("old",))] == [False, True]


def test_processes_share_a_cache_even_while_it_is_written_or_corrupt(folder):
    def run(_=None):
        return subprocess.run(
            [sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True
        ).stdout

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run, range(4))) == {"[[0, 1], [1, 2]]\n"}
    (entry,) = folder.iterdir()
    written = entry.stat().st_mtime_ns
    assert run() == "[[0, 1], [1, 2]]\n"
    assert entry.stat().st_mtime_ns == written
    entry.write_bytes(entry.read_bytes()[:100])
    assert run() == "[[0, 1], [1, 2]]\n"
