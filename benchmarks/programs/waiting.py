"""How much of a vector's work is wasted on lanes that have finished their adaptive loop.

A group of items runs for as long as its slowest. So the waste follows from each item's number of
steps, and is the same on every machine.
"""

import jax
import numpy as np

from benchmarks.programs import cases, with_libraries
from benchmarks.report import table

_GROUPS = (8, 16, 32, None)


def _operands(program: str) -> list[jax.Array]:
    return jax.device_put(next(x for x in cases.CASES if x.program == program).operands())


def _waste(steps: np.ndarray, group: int | None) -> str:
    """`steps` has a row for each item, and a column for each run of the loop."""
    groups = steps.reshape(-1, group or len(steps), steps.shape[1])
    return f"{1 - groups.mean() / groups.max(axis=1).mean():.0%}"


def main() -> None:
    solutions = jax.vmap(with_libraries.solve_predators)(*_operands("tsit5"))
    starts, effects, errors = _operands("nuts")
    steps = {
        "diffrax Tsit5": solutions.stats["num_steps"][:, None],
        "BlackJAX NUTS": with_libraries.nuts_draws(jax.vmap, starts, effects, errors, 100)[1],
    }
    header = ["idle share, in groups of", *(str(n or "all, as in jax.vmap") for n in _GROUPS)]
    rows = ([name, *(_waste(np.asarray(x), n) for n in _GROUPS)] for name, x in steps.items())
    print(table(header, rows))


if __name__ == "__main__":
    main()
