"""The kernels that `cubin_test.py` compiles: each is a function and its operands."""

import functools

import item_table
import jax
import jax.numpy as jnp
import large_test
import numpy as np
import op_table
from jax import lax

import jaxkern as jk
from jaxkern.ir.ops import MATHS
from jaxkern.maths.fma import fma

PTX_FLOATS = {"float32": "f32", "float64": "f64"}


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def pullback(function):
    return lambda *args: jax.vjp(function, *args[:-1])[1](args[-1])


@jk.elementwise
def every_operation(a, b):
    table = jnp.asarray(np.array([1, 0, 3], a.dtype))
    results = [lax.max(a, b), lax.min(a, b), a == b, a < b, table[(a <= b).astype(jnp.int32)]]
    results += [a.astype(dtype) for dtype in op_table.REAL]
    if a.dtype != bool:
        results += [a + b, a - b, a * b, lax.div(a, b), lax.rem(a, b), -a, abs(a)]
    if jnp.issubdtype(a.dtype, jnp.floating):
        names = [name for name in MATHS if name not in ("pow", "atan2", "fmod", "logistic")]
        return [*results, a**b, lax.atan2(a, b), *(getattr(jnp, x, lax.rsqrt)(a) for x in names)]
    results += [a & b, a | b, a ^ b, ~a]
    return results if a.dtype == bool else [*results, a << b, a >> b]


@jk.rowwise
def every_reduction(x):
    return x.sum(dtype=x.dtype), x.max(), x.min(), x.any(), x.all(), x.argmax()


@jk.elementwise
def loop_and_branch(x):
    def halve(y):
        return lax.cond(y > 9, lambda: jnp.exp(jnp.log(y) / 2), lambda: y / 2)

    return lax.while_loop(lambda y: y > 1, halve, x)


def look_up(table):
    return jk.vmap(lambda i: table[i * i % table.size] ** 2)(jnp.arange(2**17))


def pairs(x, y):
    return jk.vmap(lambda p: jnp.exp(-((p - y) ** 2).sum(-1)).sum())(x)


def diffuse(u):
    def step(_, u):
        return u + 0.2 * (sum(jnp.roll(u, n, axis) for n in (1, -1) for axis in (0, 1)) - 4 * u)

    return lax.fori_loop(0, 500, step, u)


def descend(w, x):
    slope = jax.grad(lambda w: jax.nn.softplus(x @ w).sum())
    return lax.fori_loop(0, 100, lambda _, w: w - 0.01 * slope(w), w)


def steps(x, count):
    return lax.fori_loop(0, count, lambda _, y: y * y - x, x)


def repeated(y):
    return functools.reduce(jax.jit(large_test.stage), np.linspace(0.1, 0.2, 4), y)


def odd_name(x):
    return x + 1


odd_name.__name__ = '"); .entry ../é\n{' + "x" * 999


def _cases():
    big, row, big_cloud = array(2**14, 1024), array(1024), array(2**14, 3)
    cases = {
        "subtract": (jk.subtract, array(2**28), array(2**28)),
        "odd length": (jk.subtract, array(2**20 + 1), array(2**20 + 1)),
        "bfloat16": (jk.subtract, *[array(2**20, dtype="bfloat16")] * 2),
        "float16": (jk.subtract, *[array(2**20, dtype="float16")] * 2),
        "short inner axis": (jk.add, array(2**16, 3), array(3)),
        "softmax": (jk.softmax, array(2**14, 1000)),
        "short rows": (jk.softmax, array(2**16, 16)),
        "wide rows": (jk.softmax, array(1024, 50000)),
        "leading axis": (functools.partial(jk.softmax, axis=0), array(256, 4096)),
        "one huge row": (jk.logsumexp, array(2**26)),
        "layer norm backward": (pullback(jk.layer_norm), big, row, row, big),
        "outer product backward": (pullback(jk.multiply), array(2**14, 1), row, big),
        "donated": (functools.partial(jk.softmax, donate=True), big),
        "past 2**31 floats": (jk.add, array(2**21 + 1, 1024), row),
        "past 2**31 bytes": (jk.add, array(2**31 + 64, dtype="int8"), array(dtype="int8")),
        "past 2**32 bytes": (jk.add, *[array(2**32 + 64, dtype="int8")] * 2),
        "loop": (loop_and_branch, array(1000)),
        "complex": (jk.divide, *[array(1000, dtype="complex64")] * 2),
        "bool": (jk.logical_xor, *[array(2**20, dtype="bool")] * 2),
        "row max": (jk.rowwise(lambda x: x.max()), big),
        "unaligned": (jk.subtract, big, big),
        "functions": (jk.elementwise(lambda x: sum(jnp.sin(i * x) for i in range(70))), row),
        "odd name": (jk.elementwise(odd_name), row),
        "small items": (jk.vmap(lambda a, b: a @ b), *[array(2**16, 4, 4)] * 2),
        "tape": (pullback(jk.vmap(lambda x: steps(x, 1000))), row, row),
        "short tape": (pullback(jk.vmap(lambda x: steps(x, 400))), row, row),
        "cloud gradient": (pullback(pairs), big_cloud, big_cloud, array(2**14)),
        "pairs": (pairs, big_cloud, big_cloud),
        "stencil": (jk.fuse(diffuse), array(64, 64)),
        "chains": (jk.vmap(descend, (0, None)), array(128, 25), array(1000, 25)),
        "cumsum": (jk.vmap(jnp.cumsum), big),
        "odd items": (jk.vmap(lambda a, b: a @ b), *[array(2**16, 3, 3)] * 2),
        "table gradient": (pullback(look_up), array(5000), array(2**17)),
        "cut": (jk.vmap(large_test.tangle, (0, None, None)), array(999, 5), 3, array(9)),
        "cut tape": (
            pullback(jk.vmap(lambda x: steps(jnp.sin(x[::-1]), 1000))),
            *[array(99, 5)] * 2,
        ),
        "cut operations": (every_operation, *[array(99, dtype="bfloat16")] * 2),
        "repeated": (jk.vmap(repeated), array(999, 3, dtype="float64")),
    }
    for dtype in ("bool", "int8", "uint16", "int32", "uint64", "bfloat16", "float32", "float64"):
        cases[f"operations {dtype}"] = (every_operation, *[array(100, dtype=dtype)] * 2)
        cases[f"reductions {dtype}"] = (every_reduction, array(5, 100, dtype=dtype))
    bodies = {
        "arithmetic": lambda a, b: (a * b + a, a / b, jnp.sqrt(a), lax.rsqrt(b), jnp.round(a)),
        "fma": lambda a, b: fma(a, b, b),
        "signs": lambda a, b: (-a, lax.max(a, b), lax.min(a, b)),
        "logarithms": lambda a, b: (jnp.log(a), jnp.log2(b), jnp.sin(a), jnp.cos(b)),
        "exp": lambda a, b: jnp.exp(a),
    }
    for dtype in PTX_FLOATS:
        for name, body in bodies.items():
            cases[f"{name} {dtype}"] = (jk.elementwise(body), *[array(32, dtype=dtype)] * 2)
    return cases


CASES = _cases()
ITEMS = {
    name: (item.mapped(jk.vmap), *item.operands(np.random.default_rng(0)))
    for name, item in item_table.PROGRAMS.items()
}
