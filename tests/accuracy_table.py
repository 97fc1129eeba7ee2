"""Prints the tables of docs/numerics.md: each bound, and the worst of the tests' own samples."""

import functools

import composite_sweep as sweep
import elementary_test
import jax
import numpy as np
import special_test
from jax import lax

import jaxkern as jk
from jaxkern.maths.registry import REALS


def describe(bound):
    def interval(x):
        if isinstance(x, range):
            return f"{x[0]} to {x[-1]}"
        return "all" if x == REALS else f"({x[0]:g}, {x[1]:g})"

    floor = f"; absolute under {bound.floor:g}" if bound.floor else ""
    return ", ".join(map(interval, bound.domain)) + floor


def row(name, function, bound, sampled):
    ours, theirs, inputs = [], [], []
    for dtype in map(np.dtype, ("float32", "float64")):
        operands, *reference = sampled(dtype)
        with jax.enable_x64(True):
            plain = np.asarray(jax.jit(function)(*operands))
        for column, got in ((ours, sweep.run(function, *operands)), (theirs, plain)):
            errors = sweep.ulps(got, *reference, floor=bound.floor)
            at = np.argmax(np.where(np.isnan(reference[0]), 0, errors))
            worst = errors[at]
            if column is ours:
                inputs.append(", ".join(str(x[at]) for x in operands) if worst else "")
            column.append(f"{worst:.1f}" if worst < 1000 else f"{worst:.0e}")
    limit = " / ".join(dict.fromkeys(f"{x:g}" for x in (bound.float32, bound.float64)))
    cells = [f"`{name}`", describe(bound), limit, " / ".join(ours), " / ".join(theirs), *inputs]
    print("|", " | ".join(cells), "|")


def main():
    print(
        "| function | domain | bound | jaxkern | XLA | worst float32 input | worst float64 input |"
    )
    print("|---" * 7 + "|")
    for name, bound in elementary_test.bounds().items():
        sampled = functools.partial(elementary_test.sampled, name)
        row(name, elementary_test.primitive(name), bound, sampled)
    for entry in sweep.bounded(is_complex=False):
        if (function := sweep.primitive(entry.name)) in vars(lax).values():
            for bound in entry.bounds:
                sampled = functools.partial(special_test.sampled, entry.name, bound)
                row(function.__name__, function, bound, sampled)
    print("\n| complex functions | bound |\n|---|---|")
    groups = {}
    for entry in sweep.bounded(is_complex=True):
        bound = entry.bounds[0]
        groups.setdefault((max(bound.float32, bound.float64), describe(bound)), []).append(
            entry.name
        )
    for (limit, domain), names in sorted(groups.items()):
        print(f"| {', '.join(f'`{name}`' for name in names)} | {limit:g} ({domain}) |")


if __name__ == "__main__":
    with jk.backend("native"):
        main()
