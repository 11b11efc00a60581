"""The disk cache of compiled kernels. Whatever goes wrong with it costs a recompile and nothing else.

An entry is named by the hash of all that determines it: compiler, flags, target and source. It holds a
checksum over that name and the binary, then the binary, and is published by rename.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = 32
# Kernels are 2 to 50 kB, so the folder stays within a few hundred megabytes.
_ENTRIES_KEPT = 8192
# Listing a full folder takes longer than a compile, so only one new entry in 256 does it.
_PRUNING_PREFIX = "00"
# Others may read as far as the umask allows. Entries are executed, so whatever it allows, they may not write.
_FOLDER_MODE, _ENTRY_MODE = 0o755, 0o644


def directory() -> Path | None:
    """None if it would be in the home folder, and the user has none."""
    try:
        chosen = os.environ.get("PATCHFOLD_CACHE_DIR") or platformdirs.user_cache_dir("patchfold")
        return Path(chosen).expanduser()
    except RuntimeError:
        return None


def compiled(key: tuple[str, ...], build: Callable[[], bytes]) -> bytes:
    """The binary stored under ``key``, or else ``build()``, stored if possible."""
    folder = directory()
    if folder is None:
        return build()
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = (folder / f"{name}.kernel").read_bytes()
        checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(name, binary):
            return binary
    binary = build()
    with contextlib.suppress(OSError):
        _publish(folder / f"{name}.kernel", _checksum(name, binary) + binary)
        if name.startswith(_PRUNING_PREFIX):
            prune(folder)
    return binary


def prune(folder: Path, kept: int = _ENTRIES_KEPT) -> None:
    """Delete the oldest entries beyond ``kept``."""
    entries = sorted(folder.glob("*.kernel"), key=lambda path: path.stat().st_mtime, reverse=True)
    for path in entries[kept:]:
        path.unlink(missing_ok=True)


def _checksum(name: str, binary: bytes) -> bytes:
    return hashlib.sha256(name.encode() + binary).digest()


def _publish(path: Path, content: bytes) -> None:
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(_FOLDER_MODE, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}.draft")
    draft.touch(_ENTRY_MODE, exist_ok=False)
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
