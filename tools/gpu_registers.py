"""Prints the registers and spills of the benchmark's programs on an H100, from ptxas.

It needs a CUDA toolkit and JAX's CUDA plugin, but no GPU. An argument filters the programs' names.
"""

import importlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_FIGURES = (r"Used (\d+) registers", r"(\d+) bytes spill stores")


def _usage(toolkit: str, ptx: Path) -> list[int]:
    command = [f"{toolkit}/bin/ptxas", "-v", "-arch=sm_90a", "-o", os.devnull, str(ptx)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return [max(map(int, re.findall(pattern, report))) for pattern in _FIGURES]


def main(pattern: str = "") -> None:
    sys.path += [str(_ROOT), str(_ROOT / "tests")]
    h100 = importlib.import_module("h100")
    toolkit = h100.toolkit() or sys.exit("There is no CUDA toolkit: set CUDA_ROOT.")
    with tempfile.TemporaryDirectory() as folder:
        # XLA reads these when it starts its first device.
        os.environ.update(h100.dumping_ptx(folder))
        # The callback of a run-time check lowers only where there is a GPU.
        os.environ["EQX_ON_ERROR"] = "nan"
        import jax

        import jaxkern as jk
        from benchmarks.programs import cases, compiling

        jax.config.update("jax_platforms", "cpu")
        print("| program | registers of each kernel | bytes spilled | compile, s |")
        print("| --- " * 4 + "|")
        chosen: dict[str, cases.Case] = {}
        for case in cases.CASES:
            if re.search(pattern, case.name) and not case.missing_library:
                chosen.setdefault(case.program, case)
        for case in chosen.values():
            function, args = compiling.function_of(case, case.program, getattr(jk, case.twin))
            start = time.perf_counter()
            h100.build(function, *args)
            seconds, used = time.perf_counter() - start, []
            for path in sorted(Path(folder).glob("*.ptx")):
                if ".entry jaxkern_" in path.read_text():
                    used.append(_usage(toolkit, path))
                path.unlink()
            if used:
                columns = (", ".join(map(str, x)) for x in zip(*used, strict=True))
                print("|", " | ".join([case.title, *columns, f"{seconds:.0f}"]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
