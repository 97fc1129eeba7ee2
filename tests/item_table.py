"""One program for each thing that an item can do, for the GPU's tests to interpret and compile."""

import dataclasses
from collections.abc import Callable

import harness
import jax
import jax.numpy as jnp
import long_axes_test
import numpy as np
from jax import lax

# More than one warp, and no whole number of them.
ITEMS = 37


@dataclasses.dataclass(frozen=True)
class Item:
    """`own` and `shared` are the shapes of the operands. An `int` stands for a position."""

    function: Callable
    own: tuple
    shared: tuple = ()
    smooth: bool = True

    def operands(self, rng):
        own = [np.arange(ITEMS) - 4 if x is int else rng.normal(size=(ITEMS, *x)) for x in self.own]
        return [*own, *(rng.normal(size=x) for x in self.shared)]

    def mapped(self, vmap):
        """Its results, and the gradients that it has."""
        function = vmap(self.function, (0,) * len(self.own) + (None,) * len(self.shared))
        floats = [i for i, x in enumerate(self.own + self.shared) if x is not int]
        if not self.smooth:
            return function
        return lambda *args: harness.with_gradients(function, args, floats)


def _arrays(x, i):
    return jnp.sin(x).T @ x[:, i % 3], x.at[i, jnp.array([i, 1])].add(x[0, :2]).max(0)


def _solves(a, b):
    factor = jnp.linalg.cholesky(a @ a.T + jnp.eye(len(a)))
    return jnp.linalg.solve(a + 6 * jnp.eye(len(a)), b), factor, jnp.linalg.slogdet(factor)[1]


def _spectra(a):
    return jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a), jnp.linalg.qr(a)


def _scan(xs, w):
    return lax.scan(lambda c, u: (jnp.tanh(w @ c + u), c[0] * u), jnp.zeros(2), xs, reverse=True)


def _checkpoints(x):
    return lax.fori_loop(0, 70_000, lambda _, c: c + 1e-5 * jnp.sin(c[::-1]), x)


def _buffer(n, x):
    def step(state):
        i, kept = state
        return i + 1, kept.at[i].set(x * i + kept[i // 2])

    return lax.while_loop(lambda state: state[0] < 3 * n, step, (0, jnp.zeros(100)))


def _draws(seed):
    keys = jax.random.split(jax.random.key(seed), 4)
    return (
        jax.random.normal(keys[0], (3,)),
        jax.random.gamma(keys[1], 2.5),
        jax.random.poisson(keys[2], 30.0),
        jax.random.permutation(keys[3], 5),
    )


PROGRAMS = {
    "small arrays": Item(_arrays, ((2, 3), int)),
    "long arrays": Item(_arrays, ((5, 13), int), smooth=False),
    "solves": Item(_solves, ((3, 3), (3,))),
    "sort": Item(lambda x: (jnp.sort(x[:6]), jnp.argsort(x)), ((70,),), smooth=False),
    "spectra": Item(_spectra, ((3, 3),), smooth=False),
    "scan": Item(_scan, ((90,),), ((2, 2),)),
    "checkpoints": Item(_checkpoints, ((2,),)),
    "buffer": Item(_buffer, (int, ()), smooth=False),
    "table": Item(lambda i, x, table: table[i * i % 7] * table[9 * i] * x, (int, ()), ((300,),)),
    "interp": Item(lambda x, y: jnp.interp(x, np.linspace(-2, 2, 300), y), ((),), ((300,),)),
    "draws": Item(_draws, (int,), smooth=False),
    **{
        f"pairwise {name}": Item(function, ((3,),), ((200, 3), (200, 2)))
        for name, function in long_axes_test.PAIRWISE.items()
    },
    **{
        f"row {name}": Item(long_axes_test.ALONG_A_ROW[name], ((70,),), smooth=name == "rotary")
        for name in ("records", "scans", "rotary", "stencil", "loop")
    },
    "row slices": Item(lambda r: r[1::2] * jnp.roll(r, 3)[::-2], ((70,),)),
    "row associative": Item(long_axes_test.ALONG_A_ROW["associative"], ((6,),)),
}
