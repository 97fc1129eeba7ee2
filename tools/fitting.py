"""Finds the time for a unit of each kind of work, from the times of whole programs."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import scipy.optimize

from jaxkern.schedule.price import Work

# The work of a program, and its time in nanoseconds.
Sample = tuple[Work, float]

# A time is known only to within this.
_NOISE = 1500
# An error that would choose a slower kernel weighs this many times as much as one the other way.
_CAUTION = 2


def fitted(samples: Sequence[Sample], lean: int) -> dict[str, float]:
    """Least squares on the logarithm of each time. They `lean` high for 1, and low for -1."""
    kinds = sorted({kind for work, _ in samples for kind in work})
    units = np.array([[work.get(kind, 0) for kind in kinds] for work, _ in samples])
    assert units.any(0).all(), "each kind needs a probe"
    times = np.array([x for _, x in samples]) + _NOISE
    # No figure can be much above this, and a light pull towards it keeps a rare kind from zero.
    most = 1 / (units / times[:, None]).max(0)

    def errors(logs: np.ndarray) -> np.ndarray:
        ratios = np.log((units @ (most * np.exp(logs)) + _NOISE) / times)
        return np.concatenate([ratios * np.where(lean * ratios < 0, _CAUTION, 1), 0.1 * logs])

    logs = scipy.optimize.least_squares(
        errors, np.full(len(kinds), -1.0), loss="soft_l1", f_scale=0.7
    ).x
    return dict(zip(kinds, most * np.exp(logs), strict=True))


def at_best(samples: Sequence[Sample]) -> dict[str, float]:
    """XLA's figures, with the usual ratio of its time to the price that they give."""
    found = fitted(samples, -1)
    ratios = ((time + _NOISE) / (work.nanoseconds(found) + _NOISE) for work, time in samples)
    return found | {"usual": statistics.geometric_mean(ratios)}


def write(module: ModuleType, **tables: Mapping[str, Any]) -> None:
    """Gives a module of figures new ones, under the docstring that it has."""

    def text(x: Any, indent: str = "") -> str:
        if not isinstance(x, Mapping):
            return repr(x if isinstance(x, int) else float(f"{x:.3g}"))
        rows = (f'{indent}    "{k}": {text(v, indent + "    ")},\n' for k, v in sorted(x.items()))
        return f"{{\n{''.join(rows)}{indent}}}"

    parts = [f'"""{module.__doc__}"""', *(f"{name} = {text(x)}" for name, x in tables.items())]
    assert module.__file__
    Path(module.__file__).write_text("\n\n".join(parts) + "\n")
