"""Compiles the benchmark's programs for an H100, and prints the time taken and ptxas's figures.

It needs ptxas and JAX's CUDA plugin, but no GPU: see docs/gpu.md. An argument filters the names.
"""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

import jaxkern as jk

_ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(_ROOT), str(_ROOT / "tests")]
h100 = importlib.import_module("h100")


def _programs(pattern: str) -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    """Each program once, at its first size, and with each robot."""
    from benchmarks.programs import cases, compiling

    x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((2**14, 1024), (1024,)))
    # The first kernel also pays for importing Pallas and starting the compiler.
    yield "the first kernel of a process", jk.add, (x, x)
    for name, args in {"pow": (x, x), "softmax": (x,), "layer_norm": (x, w, w)}.items():
        yield name, (op := getattr(jk, name)), args
        gradient = jax.grad(lambda *args, op=op: (op(*args) * args[0]).sum(), range(len(args)))
        yield f"{name}, gradient", gradient, args
    seen = set()
    for case in cases.CASES:
        key = case.program, case.robot
        if re.search(pattern, case.name) and not case.missing_library and key not in seen:
            seen.add(key)
            yield case.title, *compiling.function_of(case, case.program, getattr(jk, case.twin))


def _report(folder: str, pattern: str = "") -> None:
    print("| program | processor time, s | registers of each kernel | stack, bytes | spilled |")
    print("| --- " * 5 + "|")
    for title, function, args in _programs(pattern):
        start = sum(os.times()[:4])
        try:
            h100.build(function, *args)
        except jax.errors.JaxRuntimeError as error:
            # XLA tunes its own products and convolutions on a device.
            print(
                f"| {title} | XLA cannot compile it here: {str(error)[:60]!r} | | | |", flush=True
            )
            continue
        seconds = sum(os.times()[:4]) - start
        used = [(x.registers, x.frame, x.spilled) for x in h100.take_kernels(folder)]
        columns = [", ".join(map(str, x)) for x in zip(*used, strict=True)] or ["no kernel", "", ""]
        print("|", " | ".join([title, f"{seconds:.1f}", *columns]), "|", flush=True)


def main() -> int | str:
    if folder := os.environ.get("MOSAIC_GPU_DUMP_TO"):
        _report(folder, *sys.argv[1:])
        return 0
    if missing := h100.missing():
        return missing
    # XLA reads its settings as it starts. The callback of a run-time check needs a device.
    with tempfile.TemporaryDirectory() as folder:
        environment = h100.environment(folder) | {"EQX_ON_ERROR": "nan"}
        return subprocess.run([sys.executable, *sys.argv], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
