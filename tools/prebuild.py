"""Compiles the built-ins into the read-only part of the kernel cache. setup.py runs this.

    python tools/prebuild.py [--targets all|native|none] FOLDER
    python tools/prebuild.py --check

It finds the kernels by tracing calls of the public functions, so they cannot drift from what a
user's call asks for. `--check` lists the calls that the installed package has no kernel for.
"""

import argparse
import concurrent.futures
import functools
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

import jaxkern as jk
from jaxkern import jaxprs
from jaxkern.cpu import cache, compiler, platform, store
from jaxkern.cpu.launcher import source_of
from jaxkern.kernel import Kernel
from jaxkern.primitive.core import kernel_p

Case = tuple[Callable[..., Any], tuple[Any, ...]]

X86_TARGETS = ("avx512", "avx2", "sse2")
# Each dtype, with the Python scalars that an array of it is combined with.
SCALARS = {
    "float32": (2, 0.5),
    "float64": (2, 0.5),
    "bfloat16": (2, 0.5),
    "int32": (2,),
    "bool": (True,),
}
# Kernels in one library share the parsing of the headers, and the templates in them.
KERNELS_PER_LIBRARY = 48


def forward_cases(dtype: str) -> Iterator[Case]:
    array = jax.ShapeDtypeStruct
    x = array((3, 5), dtype)
    for op in dict.fromkeys(getattr(jk, name) for name in jk.__all__):
        if isinstance(op, Kernel):
            yield op, (x, x)
            for scalar in SCALARS[dtype]:
                yield from ((op, (x, scalar)), (op, (scalar, x)))
    # A row of one element has no reductions, and so a kernel of its own.
    for length in (5, 1):
        x, weight = array((3, length), dtype), array((length,), dtype)
        for op in (jk.softmax, jk.log_softmax, jk.logsumexp):
            for mask in (None, array(x.shape, bool)):
                yield over_rows(op), (x, mask)
        yield jk.softmax_cross_entropy, (x, array((3,), "int32"))
        for scale in (None, weight):
            yield jk.rms_norm, (x, scale)
            yield from ((jk.layer_norm, (x, scale, bias)) for bias in (None, weight))


def over_rows(op: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(op)(lambda x, mask: op(x, axis=-1, where=mask))


def gradient_cases(op: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[Case]:
    """A gradient by each subset of the arrays of floats, and by a float beside an array."""
    floats = [i for i, x in enumerate(args) if x is not None and jnp.result_type(x).kind == "f"]
    for count in range(1, len(floats) + 1):
        for subset in itertools.combinations(floats, count):
            # With the value, a row's kernel gives the statistics too.
            for derivative in (jax.grad, jax.value_and_grad)[: 1 + (not isinstance(op, Kernel))]:
                gradient = derivative(lambda *args: op(*args).sum(), subset)
                gradient.__name__ = f"{derivative.__name__} of {op.__name__} by {subset}"
                yield gradient, args


def sources_of(function: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """The kernels that jit would lower, or none if the built-in does not take these types."""
    try:
        jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    except (TypeError, ValueError, NotImplementedError):
        return []
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    equations = jaxprs.equations(jaxpr)
    return [source_of(eqn.params["call"]) for eqn in equations if eqn.primitive is kernel_p]


def kernels() -> Iterator[tuple[str, str]]:
    """Each distinct source, with the first call that needs it."""
    seen: set[str] = set()
    for x64, dtype in itertools.product((False, True), SCALARS):
        if dtype == "float64" and not x64:
            continue
        for op, args in forward_cases(dtype):
            with jax.enable_x64(x64):
                cases = [(op, args), *(gradient_cases(op, args) if dtype == "float32" else ())]
                found = {s: f.__name__ for f, args in cases for s in sources_of(f, args)}
            for source in sorted(found.keys() - seen):
                seen.add(source)
                yield source, f"{found[source]}{args}, x64={x64}"


def build_library(sources: Sequence[str], target: str, folder: Path) -> dict[str, str]:
    """Returns the library's entries for the index."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"{target}.so")
        compiler.build([cache.translation_unit(sources, target)], target, path)
        library = path.read_bytes()
    name = store.prebuilt_name(library)
    (folder / name).write_bytes(library)
    return {cache.key_of(source, target): name for source in sources}


def build(sources: Iterator[str], targets: Sequence[str], folder: Path) -> None:
    """Compiles each batch while the next is traced."""
    folder.mkdir(parents=True, exist_ok=True)
    batches = iter(lambda: list(itertools.islice(sources, KERNELS_PER_LIBRARY)), [])
    with concurrent.futures.ThreadPoolExecutor(platform.cores()) as pool:
        jobs = [
            pool.submit(build_library, x, target, folder) for x in batches for target in targets
        ]
    index = {key: name for job in jobs for key, name in job.result().items()}
    (folder / store.INDEX).write_text(json.dumps(index, indent=0, sort_keys=True))
    print(f"Prebuilt {len(index) // len(targets)} kernels for {', '.join(targets)}.")


def check() -> int:
    target = compiler.target()
    missing = [call for text, call in kernels() if not store.prebuilt(cache.key_of(text, target))]
    print(*missing, f"{len(missing)} kernels are not prebuilt for {target}.", sep="\n")
    return int(bool(missing))


def main() -> int:
    parser = argparse.ArgumentParser(description="Compiles the built-in kernels.")
    parser.add_argument("--targets", choices=("all", "native", "none"), default="all")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--check", action="store_true")
    action.add_argument("folder", type=Path, nargs="?")
    options = parser.parse_args()
    if options.check:
        return check()
    if options.targets != "none":
        native = compiler.target()
        targets = X86_TARGETS if options.targets == "all" and native in X86_TARGETS else (native,)
        build((source for source, _ in kernels()), targets, options.folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
