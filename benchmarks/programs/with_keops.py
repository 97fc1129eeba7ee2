"""The pairwise programs in KeOps's formula language, on its CPU back end."""

import numpy as np
from pykeops.numpy import LazyTensor

from benchmarks.programs.inputs import NEIGHBOURS, SOFTENING, TEMPERATURE


def _offsets(x: np.ndarray, y: np.ndarray) -> LazyTensor:
    return LazyTensor(y[None]) - LazyTensor(x[:, None])


def _of_each_point(values: np.ndarray) -> LazyTensor:
    return LazyTensor(values.reshape(1, len(values), -1))


def gaussian(x: np.ndarray, y: np.ndarray, v: np.ndarray) -> np.ndarray:
    return ((-_offsets(x, y).sqnorm2()).exp() * _of_each_point(v)).sum(1)


gaussian_8_sides = gaussian_16 = gaussian_64 = gaussian


def gravity(x: np.ndarray, masses: np.ndarray) -> np.ndarray:
    offsets = _offsets(x, x)
    return (_of_each_point(masses) * (offsets.sqnorm2() + SOFTENING).rsqrt() ** 3 * offsets).sum(1)


def sinkhorn(x: np.ndarray, y: np.ndarray, potential: np.ndarray) -> np.ndarray:
    exponents = (_of_each_point(potential) - _offsets(x, y).sqnorm2()) / TEMPERATURE
    return -TEMPERATURE * exponents.logsumexp(1)


def neighbours(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _offsets(x, y).sqnorm2().argKmin(NEIGHBOURS, 1)
