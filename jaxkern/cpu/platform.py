"""What differs between Linux and macOS. A Linux with no /proc takes the same paths as macOS."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxkern import _runtime
from jaxkern.errors import UnsupportedHere

IS_MACOS = sys.platform == "darwin"
PROC = Path("/proc")

# Kernels leave the rest of a process's memory mappings to others.
_SHARE_OF_MAPPINGS = 0.9
_loads = itertools.count(1)


def cores() -> int:
    """How many this process may use."""
    return (os.cpu_count() or 1) if sys.platform == "darwin" else len(os.sched_getaffinity(0))


def has_compiler(name: str) -> bool:
    """Without Apple's Command Line Tools, what is in /usr/bin only offers to install them."""
    path = shutil.which(name)
    if IS_MACOS and path == f"/usr/bin/{name}":
        return not subprocess.run(["xcode-select", "-p"], capture_output=True).returncode
    return bool(path)


def linker_flags(is_zig: bool = False) -> tuple[str, ...]:
    if IS_MACOS:
        # Every library must name libSystem, even one that calls nothing in it.
        return "-lSystem", "-Wl,-x"
    # A library would otherwise take four memory mappings, and a process has a limited number.
    return "-s", "-Wl,-z,norelro", *["-Wl,-z,noseparate-code"] * (not is_zig)


def load_copy(key: str, library: bytes, symbol: str) -> None:
    """Loads a kernel from a private copy, which no later change to a file can reach."""
    folder = PROC / "self/fd"
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(prefix="jaxkern-") as scratch:
            (path := Path(scratch, f"{key}.so")).write_bytes(library)
            return _runtime.load_kernel(key, bytes(path), symbol)
    # A copy in memory also loads where the temporary folder is mounted noexec.
    with open(_runtime.memory_file(symbol), "wb") as file:
        file.write(library)
        file.flush()
        # dlopen takes a path that it has seen for the same library, and descriptors are reused.
        # So each call spells a new number into the path, with "./" for a 1 and "/" for a 0.
        unseen = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        return _runtime.load_kernel(key, f"{folder}/{unseen}{file.fileno()}".encode(), symbol)


def pinned(folder: str, descriptor: int) -> Path:
    """A path to an open folder. Through /proc, whoever owns a parent cannot swap the folder."""
    path = PROC / f"self/fd/{descriptor}"
    return path if path.is_dir() else Path(folder).resolve()


def kill(process: int) -> None:
    """With its children, if they are listed: GCC's command only starts the compiler proper."""
    children = []
    with contextlib.suppress(OSError):
        children = (PROC / f"{process}/task/{process}/children").read_text().split()
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, signal.SIGKILL)
    for child in children:
        kill(int(child))


def check_mappings() -> None:
    """A kernel is never unloaded, and a process that runs out of mappings crashes."""
    if not (setting := PROC / "sys/vm/max_map_count").exists():
        return
    limit = int(setting.read_text())
    if (PROC / "self/maps").read_bytes().count(b"\n") > _SHARE_OF_MAPPINGS * limit:
        raise UnsupportedHere(
            f"this process has loaded so many kernels that it is near its limit of {limit:,} "
            "memory mappings",
            "pass the values that vary as operands, or raise the sysctl vm.max_map_count",
        )
