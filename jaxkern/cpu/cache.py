"""From a kernel's source to loaded code: prebuilt, else cached, else compiled now."""

import contextlib
import functools
import hashlib
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxkern import _runtime
from jaxkern.cpu import compiler, platform, store
from jaxkern.cpu.statements import APART
from jaxkern.errors import UnsupportedHere

# Fewer kernels than this are not why a process runs out of memory mappings.
_FEW_KERNELS = 1000
# About 30,000 operations.
_UNIT_CHARACTERS = 1_500_000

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
        if _runtime.is_loaded(plain) or _loads_prebuilt(plain):
            return plain
        key = key_of(source, compiler.target(), compiler.users_flags())
        if not _runtime.is_loaded(key):
            _check_mappings()
            with store.user_folder() as folder:
                if not (folder and _loads_cached(key, folder)):
                    _compile(source, key, folder)
    return key


def is_found(key: str) -> bool:
    """Whether a kernel that `load` once gave is loaded, or can be without its source."""
    with _locks.setdefault(key, threading.Lock()):
        if _runtime.is_loaded(key):
            return True
        _check_mappings()
        with store.user_folder() as folder:
            return bool(folder and _loads_cached(key, folder))


def _loads_prebuilt(key: str) -> bool:
    # The package's file system may be mounted noexec.
    with contextlib.suppress(RuntimeError):
        if library := store.prebuilt(key):
            _runtime.load_kernel(key, bytes(library), _symbol(key))
            return True
    return False


def _loads_cached(key: str, folder: Path) -> bool:
    """From a copy: another host that shares the folder may replace the file."""
    with contextlib.suppress(OSError, RuntimeError):
        if library := store.fetch(folder, f"{key}.so"):
            platform.load_copy(key, library, _symbol(key))
            return True
    return False


def _check_mappings() -> None:
    if len(_locks) >= _FEW_KERNELS:
        platform.check_mappings()


def _units(source: str) -> list[str]:
    """A source in parts of like size: one for each compiler, or more to bound their memory."""
    head, *pieces = source.split(APART)
    rounds = -(-len(source) // (_UNIT_CHARACTERS * compiler.processes()))
    count = max(min(rounds * compiler.processes(), len(pieces)), 1)
    return [head + "".join(pieces[i::count]) for i in range(count)]


def _compile(source: str, key: str, folder: Path | None) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="jaxkern-", ignore_cleanup_errors=True) as scratch:
            path = Path(scratch, f"{key}.so")
            compiler.build([_exported(x, key) for x in _units(source)], compiler.target(), path)
            library = path.read_bytes()
        platform.load_copy(key, library, _symbol(key))
    except (OSError, RuntimeError) as error:
        raise UnsupportedHere(
            f"its code cannot be built and loaded ({error})",
            "check CXX, and set TMPDIR to a folder that can be written and is not mounted noexec",
        ) from error
    if folder:
        store.put(folder, f"{key}.so", library)
