"""Small programs that each bring out one kind of work, for `measure_costs.py`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.corpus import repeat


class Probe(NamedTuple):
    """A function, and its arguments for one item."""

    name: str
    function: Callable[..., Any]
    arguments: list[np.ndarray]
    items: int = 1
    is_summed: bool = False


# A GPU gets this many times the items, up to so many bytes of them.
_GPU_SCALE, _GPU_BYTES = 128, 256 << 20
# Each keeps a number from 0 to 1 about there, so that it can be repeated.
_OF_NUMBERS: dict[str, Callable[[Array], Array]] = {
    "plain": lambda x: x * (1.0 - x) + 0.25,
    "quotient": lambda x: 0.5 / (x + 0.5),
    "exp": lambda x: jnp.exp(-x),
    "log": jnp.log1p,
    "sin": jnp.cos,
    "pow": lambda x: (x + 0.1) ** x,
}


def _key(x: Array) -> Array:
    return jax.random.key((x.ravel()[0] * 1e6).astype(np.int32))


def _place(table: Array | np.ndarray, x: Array) -> Array:
    return (x * (len(table) - 1)).astype(np.int32)


def _convolved(x: Array) -> Array:
    features = x.shape[-1]
    weights = x[:9, :features].reshape(3, 3, features, features)
    return lax.conv_general_dilated(x[None], weights, (1, 1), "SAME", dimension_numbers=_NHWC)


def _definite(x: Array) -> Array:
    return x + x.T + 2 * len(x) * jnp.eye(len(x))


def _bend(x: Array) -> Array:
    return x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * x[1:-1, 1:-1]


def _attention(x: Array) -> Array:
    return jax.grad(lambda x: (jax.nn.softmax(x @ x.T) @ x).var())(x)


def _many_sums(x: Array) -> Array:
    return functools.reduce(lambda y, _: y / y.sum() + 0.1, range(12), x)


def _column_totals(x: Array) -> Array:
    return lax.fori_loop(1, len(x), lambda j, x: x.at[:, j].set(x[:, j] + x[:, j - 1] / 2), x)


_OF_TABLES: dict[str, Callable[[np.ndarray, Array], Array]] = {
    "lookup": lambda table, x: jnp.asarray(table)[_place(table, x)],
    "bisection": jnp.searchsorted,
    "scattered sum": lambda table, x: jnp.zeros_like(table).at[_place(table, x)].add(x),
    "sum": lambda table, x: table[:300] * x,
}
_NHWC = "NHWC", "HWIO", "NHWC"
_SQUARES = [((4, 4), 2000), ((8, 8), 300), ((16, 16), 60), ((30, 30), 1), ((64, 64), 8)]
_ROWS = [((8,), 30_000), ((100,), 500), ((1000,), 1), ((1000,), 4000)]
_LINES = [((4000,), 1), ((300_000,), 1), ((16,), 5000)]
# A function, and the shape and the number of its items in each probe.
_OF_ARRAYS: dict[str, tuple[Callable[[Array], Any], Sequence[tuple[tuple[int, ...], int]]]] = {
    "copy": (
        lambda x: x + 1,
        [((n,), 1) for n in (8, 10**4, 10**5, 10**6, 5 * 10**6, 12 * 10**6)]
        + [((), n) for n in (8, 10**5, 10**6, 12 * 10**6)],
    ),
    "complex": (lambda x: _four_times(lambda z: z * z + 0.1j, x + 0j), _LINES[:2]),
    "complex function": (lambda x: jnp.exp(1j * x) / jnp.sqrt(x + 1j), _LINES[:2]),
    "start": (lambda x: functools.reduce(lambda y, _: y / y.sum(), range(100), x), [((8,), 1)]),
    "series": (lambda x: lax.igamma(x + 1, x), [((), 20_000)]),
    "bits": (lambda x: jax.random.bits(_key(x), x.shape), _LINES),
    "draw": (lambda x: jax.random.gamma(_key(x), x + 1), [((), 2000)]),
    "whole quotient": (lambda x: 10**6 // (1 + _place(x, x)), _LINES[:2]),
    "total": (jnp.sum, _ROWS),
    "column total": (lambda x: x.sum(0), [((100, 100), 1), ((1000, 1000), 1)]),
    "search": (jnp.argmax, _ROWS),
    "softmax": (jax.nn.softmax, _ROWS),
    "running": (jnp.cumsum, _ROWS),
    "sort": (jnp.sort, [((9,), 5000), ((100,), 200), ((1000,), 1), ((100, 25), 1)]),
    "fft": (jnp.fft.rfft, [((256,), 500), ((4096,), 1)]),
    "top": (lambda x: lax.top_k(x, 4), _ROWS),
    "gather": (lambda x: x[_place(x, x)], _LINES),
    "rows of a table": (
        lambda x: x[_place(x, x[:, 0])].sum(0),
        [((500, 16), 1), ((200_000, 16), 1)],
    ),
    "scatter": (lambda x: x.at[_place(x, x)].add(x), _LINES),
    "edge": (lambda x: jnp.roll(x, 1) - jnp.roll(x, -1), _LINES),
    "stages": (
        lambda x: _bend(jnp.abs(_bend(x))),
        [((x, x), 1) for x in (40, 300, 1000, 2400)] + [((60, 60, 60), 1), ((150, 150, 60), 1)],
    ),
    "scores": (_attention, [((n, 32), 1) for n in (256, 1500, 4096)]),
    "stride": (lambda x: jnp.stack([x[::2] - x[1::2], x[::2] + x[1::2]], -1).ravel(), _LINES),
    "shuffle": (lambda x: x.T + 1, [((4, 4), 20_000), ((100, 100), 1), ((1500, 1500), 1)]),
    "window": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (5, 5), (1, 1), "SAME"),
        [((60, 60), 1), ((500, 500), 1)],
    ),
    "pool": (
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "SAME"),
        [((60, 60), 1), ((28, 28), 200)],
    ),
    "filter": (lambda x: jnp.convolve(x, x[:9]), _LINES),
    "convolution": (_convolved, [((64, 64, n), 1) for n in (1, 3, 8, 32)]),
    "product": (lambda x: x @ x, [*_SQUARES, ((128, 128), 1), ((128, 128), 16), ((500, 500), 1)]),
    "thin product": (lambda x: x @ x[0], [*_SQUARES[2:], ((300, 300), 1), ((3000, 3000), 1)]),
    "turned product": (lambda x: x[0] @ x, [((300, 300), 1), ((1200, 1200), 1), ((3000, 3000), 1)]),
    "narrow product": (lambda x: x @ x[:4].T, [((2000, 4), 1), ((2000, 200), 1)]),
    "cholesky": (lambda x: jnp.linalg.cholesky(_definite(x)), [*_SQUARES, ((200, 200), 1)]),
    "solve": (lambda x: jnp.linalg.solve(_definite(x), x[0]), [*_SQUARES, ((200, 200), 1)]),
    "eigh": (lambda x: jnp.linalg.eigh(_definite(x)), _SQUARES),
    "eigvalsh": (lambda x: jnp.linalg.eigvalsh(_definite(x)), _SQUARES),
    "svd": (jnp.linalg.svd, _SQUARES),
    "loop of sums": (
        functools.partial(repeat, 300, lambda x: jnp.sqrt(x / x.sum() + 0.1)),
        [((n,), 1) for n in (4, 100, 1000, 5000, 100_000)],
    ),
    "long loop": (
        functools.partial(repeat, 300, _many_sums),
        [((n,), 1) for n in (2, 10, 32, 300)],
    ),
    "long loop with a sort": (
        functools.partial(repeat, 300, lambda x: _many_sums(jnp.sort(x))),
        [((n,), 1) for n in (3, 8)],
    ),
    "loop of solves": (
        functools.partial(repeat, 100, lambda x: jnp.linalg.inv(_definite(x))),
        [((3, 3), 1), ((20, 20), 1)],
    ),
    "loop over columns": (_column_totals, [((n, n), 1) for n in (60, 200, 256, 500, 512)]),
    "loop of updates": (
        lambda x: lax.fori_loop(0, len(x), lambda i, x: (x - x[i] / 9).at[i].set(x[0]), x),
        [((30, 30), 1), ((150, 150), 1)],
    ),
    "loop": (
        functools.partial(repeat, 300, lambda x: 0.9 * x + 0.1 * jnp.flip(x) ** 2),
        [((), 1), ((), 1000), ((4,), 1), ((4,), 64), ((100,), 1), ((3000,), 1)],
    ),
}


def _random(shape: tuple[int, ...], dtype: type = np.float32) -> list[np.ndarray]:
    return [np.asarray(np.random.default_rng(0).random(shape), dtype)]


def _four_times(step: Callable[[Array], Array], x: Array) -> Array:
    return step(step(step(step(x))))


def probes() -> Iterator[Probe]:
    for name, step in _OF_NUMBERS.items():
        for dtype in (np.float32, np.float64):
            function, title = functools.partial(_four_times, step), f"{name} {dtype.__name__}"
            yield Probe(title, function, _random((12_000,), dtype))
            yield Probe(f"{title}, in lanes", function, _random((), dtype), 200_000)
    for size in (10, 1000, 100_000):
        table = np.linspace(0, 1, size, dtype=np.float32)
        for name, of_table in _OF_TABLES.items():
            function = functools.partial(of_table, table)
            yield Probe(f"{name} {size}", function, _random(()), 300_000, "sum" in name)
    for name, (of_array, sizes) in _OF_ARRAYS.items():
        yield from (
            Probe(f"{name} {x} x {items}", of_array, _random(x), items) for x, items in sizes
        )


def filling_a_gpu(probe: Probe) -> Probe:
    """With more items, if it has several."""
    room = _GPU_BYTES // sum(x.nbytes for x in probe.arguments)
    items = max(min(probe.items * _GPU_SCALE, room), probe.items)
    return probe._replace(items=items) if probe.items > 1 else probe


def _with_features(n: int) -> Probe:
    return Probe("", _convolved, _random((64, 64, n)))


def _of_matrices(function: Callable[[Array], Any], items: int) -> Callable[[int], Probe]:
    return lambda n: Probe("", function, _random((n, n)), items)


_ORDERS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 200, 256, 320, 400, 512)
# For each routine of XLA's libraries, a probe of any size, and the sizes to try.
ROUTINES: dict[str, tuple[Callable[[int], Probe], Sequence[int]]] = {
    "product": (_of_matrices(lambda x: x @ x, 1), _ORDERS[8:]),
    "features": (_with_features, _ORDERS[:7]),
    "eigh": (_of_matrices(lambda x: jnp.linalg.eigh(_definite(x)), 32), _ORDERS),
    "svd": (_of_matrices(jnp.linalg.svd, 32), _ORDERS),
    "qr": (_of_matrices(jnp.linalg.qr, 8), _ORDERS),
}
