"""Finding and running the C++ compiler."""

import contextlib
import functools
import importlib.util
import itertools
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

from jaxkern import _runtime, config
from jaxkern.errors import BadSetting, OurFault, UnsupportedHere

# A wheel carries a copy of the headers. A checkout and Bazel's runfiles have them in csrc/.
_PACKAGED = Path(__file__).with_name("include")
INCLUDE = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "csrc"

# A library would take four, and a process has a limited number.
_TWO_MAPPINGS = "-Wl,-z,noseparate-code,-z,norelro"
_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-nostdlib", "-fno-exceptions", "-s", "-pipe"),
    "-fvisibility=hidden",
    _TWO_MAPPINGS,
    # It comes after the words of CXX, and so undoes a -ffast-math there, or any part of one.
    "-fno-fast-math",
    # Integers wrap, and the user's a * b + c rounds twice.
    *("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    # GCC would undo the interleaving of vectors, and put off each addition of a long sum until its
    # end, spilling all the terms. Clang ignores the option.
    *("-fno-tree-ter", "-Wno-ignored-optimization-argument"),
)
_FOR_ZIG = {"-march=x86-64": "-march=x86_64", _TWO_MAPPINGS: "-Wl,-z,norelro"}
_SHOWN_OUTPUT = 4000
# Each names its baseline, because a compiler's default may be more than that: zig's is this CPU.
_SSE2 = ("-march=x86-64",)
_AVX2 = (*_SSE2, "-mavx2", "-mfma", "-mf16c", "-mbmi2")
_TARGET_FLAGS = {
    "sse2": _SSE2,
    "avx2": _AVX2,
    "avx512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    "neon": ("-mcpu=generic",),
}


@functools.cache
def target() -> str:
    """The instruction set that kernels are compiled for."""
    available = _runtime.simd_targets()
    chosen = config.simd() or available[0]
    if chosen not in available:
        raise BadSetting(f"JAXKERN_SIMD is {chosen!r}, but this CPU runs {', '.join(available)}.")
    return chosen


def flags(target: str) -> tuple[str, ...]:
    return (*_FLAGS, *_TARGET_FLAGS.get(target, ()))


def _chosen() -> list[str]:
    """The words of CXX. A path with spaces or a stray quote in it is one word."""
    chosen = config.compiler() or ""
    with contextlib.suppress(ValueError):
        if not shutil.which(chosen):
            return shlex.split(chosen)
    return [chosen]


def users_flags() -> list[str]:
    """The options in CXX, which may change what the code does, or where it can run."""
    return list(itertools.dropwhile(lambda word: not word.startswith("-"), _chosen()))


def find() -> list[str]:
    """The command that starts a compiler: CXX, else the system's, else PyPI's ziglang."""
    if words := _chosen():
        if shutil.which(words[0]):
            return words
        raise UnsupportedHere(
            f"CXX is {config.compiler()!r}, which is not a program", "correct or unset CXX"
        )
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        return [str(Path(zig.origin).with_name("zig")), "c++"]
    raise UnsupportedHere(
        "there is no C++ compiler", "install g++, clang++ or the extra jaxkern[compiler]"
    )


def build(source: str, target: str, library: Path) -> None:
    """Compiles `source` to `library`, whose folder it uses for scratch."""
    if (failure := _run(source, target, library)) is None:
        return
    # A compiler that cannot build an empty kernel is at fault. Otherwise our source is.
    if _run('#include "kernel/kernel.h"\n', target, library.with_name("probe.so")):
        raise UnsupportedHere(failure, "set CXX to g++ 12, clang++ 14 or later")
    raise OurFault(f"its C++ does not build: {failure}")


def _kill(process: int) -> None:
    """With its children: the command is only a driver, which starts the compiler proper."""
    children = []
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, signal.SIGKILL)
    for child in children:
        _kill(int(child))


def _run(source: str, target: str, library: Path) -> str | None:
    """What went wrong, if anything."""
    file = library.with_suffix(".cc")
    file.write_text(source)
    command = [*find(), *flags(target), f"-I{INCLUDE}", str(file), "-o", str(library)]
    if Path(command[0]).name == "zig":
        command = [_FOR_ZIG.get(word, word) for word in command]
    # Left alone, zig needs a home and keeps a second, unbounded cache there. And a compiler that
    # is killed leaves its temporary files.
    folders = ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR", "TMPDIR")
    scratch = dict.fromkeys(folders, str(library.parent))
    with subprocess.Popen(
        command,
        env=os.environ | scratch,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        try:
            output, _ = process.communicate()
        except BaseException:
            _kill(process.pid)
            raise
    if not process.returncode and library.exists():
        return None
    return (
        f"the compiler failed with status {process.returncode}:\n"
        f"$ {shlex.join(command)}\n{output[:_SHOWN_OUTPUT]}"
    )
