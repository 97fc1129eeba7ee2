"""Finding and running the C++ compiler."""

import collections
import contextlib
import functools
import importlib.util
import itertools
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from jaxkern import _runtime, config
from jaxkern.cpu import platform
from jaxkern.errors import BadSetting, OurFault, UnsupportedHere

# A wheel carries a copy of the headers. A checkout and Bazel's runfiles have them in csrc/.
_PACKAGED = Path(__file__).with_name("include")
INCLUDE = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "csrc"

_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-nostdlib", "-fno-exceptions", "-pipe"),
    "-fvisibility=hidden",
    # It comes after the words of CXX, and so undoes a -ffast-math there, or any part of one.
    "-fno-fast-math",
    # Integers wrap, and the user's a * b + c rounds twice.
    *("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    # GCC would undo the interleaving of vectors, and put off each addition of a long sum until its
    # end, spilling all the terms. Clang ignores the option.
    # Scalar code gains nothing from the compiler's own vectors but shuffles.
    "-fno-tree-slp-vectorize",
    *("-fno-tree-ter", "-Wno-ignored-optimization-argument"),
)
_SHOWN_OUTPUT = 4000
# Each may take a few hundred megabytes.
_MOST_PROCESSES = 8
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


def vector_bytes(name: str | None = None) -> int:
    return {"avx512": 64, "avx2": 32}.get(name or target(), 16)


def flags(target: str, is_zig: bool = False) -> tuple[str, ...]:
    own = [x.replace("x86-64", "x86_64") if is_zig else x for x in _TARGET_FLAGS.get(target, ())]
    return (*_FLAGS, *platform.linker_flags(is_zig), *own)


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
        if platform.has_compiler(name):
            return [name]
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        return [str(Path(zig.origin).with_name("zig")), "c++"]
    raise UnsupportedHere(
        "there is no C++ compiler", "install g++, clang++ or the extra jaxkern[compiler]"
    )


def build(units: Sequence[str], target: str, library: Path) -> None:
    """Compiles and links some sources to `library`, whose folder it uses for scratch."""
    if (failure := _build(units, target, library)) is None:
        return
    # A compiler that cannot build an empty kernel is at fault. Otherwise our source is.
    if _build(['#include "kernel/kernel.h"\n'], target, library.with_name("probe.so")):
        raise UnsupportedHere(failure, "set CXX to g++ 12, clang++ 14 or later")
    raise OurFault(f"its C++ does not build: {failure}")


def processes() -> int:
    """How many compilers run at once."""
    return min(platform.cores(), _MOST_PROCESSES)


def _build(units: Sequence[str], target: str, library: Path) -> str | None:
    """What went wrong, if anything."""
    files = [library.with_suffix(f".{i}.cc") for i in range(len(units))]
    for file, source in zip(files, units, strict=True):
        file.write_text(source)
    if len(files) > 1:
        jobs = [(["-c", str(x)], x.with_suffix(".o")) for x in files]
        if failure := _run_all(jobs, target):
            return failure
        files = [output for _, output in jobs]
    return _run_all([(list(map(str, files)), library)], target)


def _run_all(jobs: Sequence[tuple[list[str], Path]], target: str) -> str | None:
    """Each job has some arguments and an output. Returns the first failure."""
    running: collections.deque[tuple[subprocess.Popen[bytes], Path]] = collections.deque()
    try:
        for i, (arguments, output) in enumerate(jobs):
            running.append((_start(arguments, target, output), output))
            while len(running) > (processes() - 1 if jobs[i + 1 :] else 0):
                if failure := _wait(*running[0]):
                    return failure
                running.popleft()
    finally:
        for process, _ in running:
            if process.poll() is None:
                platform.kill(process.pid)
                process.wait()
    return None


def _start(arguments: Sequence[str], target: str, output: Path) -> subprocess.Popen[bytes]:
    command = find()
    options = flags(target, is_zig=Path(command[0]).name == "zig")
    command += [*options, f"-I{INCLUDE}", *arguments, "-o", str(output)]
    # Left alone, zig needs a home and keeps a second, unbounded cache there. And a compiler that
    # is killed leaves its temporary files.
    folders = ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR", "TMPDIR")
    environment = os.environ | dict.fromkeys(folders, str(output.parent))
    with output.with_suffix(".log").open("wb") as log:
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def _wait(process: subprocess.Popen[bytes], output: Path) -> str | None:
    if not process.wait() and output.exists():
        return None
    said = output.with_suffix(".log").read_text(errors="replace")
    assert isinstance(process.args, list)
    return (
        f"the compiler failed with status {process.returncode}:\n"
        f"$ {shlex.join(process.args)}\n{said[:_SHOWN_OUTPUT]}"
    )
