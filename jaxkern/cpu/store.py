"""Libraries and plans on disk: the user's cache folder, and the read-only one that the build fills.

Loading a damaged library can crash the process, so each is checked against a digest. That ends a
file of the user's, and names a prebuilt one. Whatever goes wrong on disk, the outcome is a miss.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from jaxkern import config
from jaxkern.cpu import platform

PREBUILT = Path(__file__).with_name("prebuilt")
INDEX = "index.json"

_DIGEST_BYTES = hashlib.sha256().digest_size
# No file takes less of a disk.
_BLOCK_BYTES = 4096
# To look through a full folder takes longer than to compile a kernel. So that is done by chance,
# about this many times while as many bytes as the cap are written.
_LOOKS = 256
# The folder may hold the user's other files, which are never evicted.
_OURS = re.compile(r"[0-9a-f]{32}\.(so|plan)(\.[0-9a-f]{16})?")


def _sealed(name: str, content: bytes) -> bytes:
    return content + hashlib.sha256(name.encode() + content).digest()


def prebuilt_name(library: bytes) -> str:
    """It is loaded where it lies, and on macOS nothing may follow a library's signature."""
    return f"{hashlib.sha256(library).hexdigest()[:32]}.so"


def prebuilt(key: str) -> Path | None:
    """The library in the package that holds this kernel. It is trusted as the package's code is."""
    name = _index(PREBUILT).get(key)
    return _verified(PREBUILT / name) if name else None


@functools.cache
def _index(folder: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((folder / INDEX).read_bytes())
    return {}


@functools.cache
def _verified(path: Path) -> Path | None:
    with contextlib.suppress(OSError):
        return path if path.name == prebuilt_name(path.read_bytes()) else None
    return None


@contextlib.contextmanager
def user_folder(is_needed: bool = True) -> Iterator[Path | None]:
    """The cache folder, or None unless it exists or can be made, and only this user can write it.

    One that is not needed is neither made nor missed.
    """
    chosen = config.cache_dir()
    with contextlib.ExitStack() as stack:
        folder = None
        if chosen:
            try:
                if is_needed:
                    os.makedirs(chosen, 0o700, exist_ok=True)
                descriptor = os.open(chosen, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                if not _is_private(os.fstat(descriptor)):
                    raise PermissionError("another user can write to it")
                folder = platform.pinned(chosen, descriptor)
            except OSError as error:
                if is_needed:
                    _report(chosen, error.strerror or str(error))
        yield folder


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _report(folder: str | None, problem: str) -> None:
    logging.getLogger("jaxkern").warning(
        "jaxkern cannot keep kernels in %s (%s), so each process compiles its own. "
        "Set JAXKERN_CACHE_DIR to a folder that only you can write.",
        folder,
        problem,
    )


def fetch(folder: Path, name: str) -> bytes | None:
    """The entry, if it is whole and no other user could have written it."""
    path = folder / name
    try:
        status = path.lstat()
        if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
            return None
        sealed = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    content = sealed[:-_DIGEST_BYTES]
    return content if sealed == _sealed(name, content) else None


def put(folder: Path, name: str, content: bytes) -> None:
    """Adds an entry if it can. Other processes see all of it or none."""
    path = folder / name
    partial = folder / f"{path.name}.{secrets.token_hex(8)}"
    try:
        size, most = max(len(content), _BLOCK_BYTES), config.cache_bytes()
        if secrets.randbelow(most // _LOOKS + 1) <= size:
            _evict(folder, most - size)
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            file.write(_sealed(name, content))
        os.replace(partial, path)
    except OSError as error:
        _report(config.cache_dir(), error.strerror or str(error))
        with contextlib.suppress(OSError):
            partial.unlink()


def _evict(folder: Path, room: int) -> None:
    """Keeps the most recently used entries that fit. A process that has loaded one is unharmed."""
    entries = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = (folder / name).lstat()
            entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), name))
    for _, size, name in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            (folder / name).unlink(missing_ok=True)
