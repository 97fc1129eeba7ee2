"""From a kernel's source to loaded code: prebuilt, else cached, else compiled now."""

import functools
import hashlib
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxkern import _runtime
from jaxkern.cpu import compiler, store
from jaxkern.errors import UnsupportedHere

_locks: dict[str, threading.Lock] = {}


@functools.cache
def _headers() -> bytes:
    paths = [compiler.INCLUDE / "abi.h", *sorted((compiler.INCLUDE / "kernel").rglob("*.h"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def key_of(source: str, target: str, users_flags: Sequence[str] = ()) -> str:
    """Covers all that decides what the code does. Not the compiler: a hit must not need one."""
    text = "\n".join([target, *users_flags, *compiler.flags(target), source])
    return hashlib.sha256(_headers() + text.encode()).hexdigest()[:32]


def translation_unit(sources: Iterable[str], target: str) -> str:
    """Any number of kernels, each exported under its key."""
    return "".join(_exported(source, key_of(source, target)) for source in sources)


def _exported(source: str, key: str) -> str:
    return f"#define JK_KERNEL {_symbol(key)}\n{source}#undef JK_KERNEL\n"


def _symbol(key: str) -> str:
    return f"jk_{key}"


def load(source: str) -> str:
    """Makes the kernel known to the handler, and returns its key."""
    plain = key_of(source, compiler.target())
    with _locks.setdefault(plain, threading.Lock()):
        if _runtime.is_loaded(plain) or _loads(plain, store.prebuilt(plain)):
            return plain
        key = key_of(source, compiler.target(), compiler.users_flags())
        if not _runtime.is_loaded(key):
            with store.user_folder() as folder:
                if not (folder and _loads(key, store.fetch(folder, key))):
                    _compile(source, key, folder)
    return key


def _loads(key: str, library: Path | None) -> bool:
    if library is None:
        return False
    try:
        _runtime.load_kernel(key, bytes(library), _symbol(key))
    except RuntimeError:
        # Another process has just evicted it, or its file system is mounted noexec.
        return False
    return True


def _compile(source: str, key: str, folder: Path | None) -> None:
    target = compiler.target()
    try:
        with tempfile.TemporaryDirectory(prefix="jaxkern-", ignore_cleanup_errors=True) as scratch:
            library = Path(scratch, f"{key}.so")
            compiler.build(_exported(source, key), target, library)
            if folder:
                store.put(folder, key, library.read_bytes())
            if not (folder and _loads(key, store.fetch(folder, key))):
                _runtime.load_kernel(key, bytes(library), _symbol(key))
    except (OSError, RuntimeError) as error:
        raise UnsupportedHere(
            f"its code cannot be built and loaded ({error})",
            "check CXX, and set TMPDIR to a folder where programs can be written and run",
        ) from error
