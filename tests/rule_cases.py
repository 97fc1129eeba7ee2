"""For each rule of the registry, small functions that use its primitive.

Each takes `(x, y, i, p)`. `x` and `y` are both vectors of n entries or both n x n matrices, with
entries in (-1, 1), and may be one array. `i` has n ids with repeats, and `p` is a permutation.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive

import jaxkern as jk
from jaxkern.frontend import folding
from jaxkern.frontend.rules import composites, linalg, sorting

# Those that the installed JAX has, and our own.
PRIMITIVES = {
    value.name: value
    for name, module in list(sys.modules.items())
    if name.startswith("jax")
    for value in list(vars(module).values())
    if issubclass(type(value), Primitive)
}
# A jaxpr never holds these: tracing drops the first, and JAX 0.10 makes the second a closed_call.
for _name in ["stage", *["eval_jaxpr"] * ("closed_call" in PRIMITIVES)]:
    del PRIMITIVES[_name]


@dataclasses.dataclass(frozen=True)
class Case:
    """The uses of one primitive.

    Attributes:
      prepare: takes `x` and `y` into its domain, before one of them is given twice.
      longest: the greatest n that it is tried at.
      has_complex: if `x` and `y` are complex, so are its operands.
    """

    functions: tuple[Callable, ...]
    prepare: Callable = lambda x: x
    longest: float = math.inf
    has_complex: bool = True


CASES = {}
# No program has these, but the forms of other primitives do.
ONLY_IN_FORMS = ("jaxkern_leading_product",)


def case(name, *functions, **fields):
    assert name not in CASES, name
    CASES[name] = Case(functions, **fields)


def bound(name, /, *args, **params):
    return PRIMITIVES[name].bind(*args, **params)


def of_lax(names, count, **fields):
    """Element-wise primitives that a function of `lax` with the same name binds."""
    for name in names.split():

        def function(x, y, i, p, name=name):
            own = getattr(lax, f"bitwise_{name}", None) or getattr(lax, name, None)
            return (own or functools.partial(bound, name))(*(x, y, x)[:count])

        case(name, function, **fields)


def positive(x):
    return x + 1.5


def whole(x):
    return (x * 1000).astype(np.int32)


def coarse(x):
    """With ties."""
    return lax.complex(coarse(x.real), coarse(x.imag)) if x.dtype.kind == "c" else jnp.round(2 * x)


def near_one(x):
    return 1 + x / x.size


def last(x):
    return x.ndim - 1


# fmt: off
of_lax("abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil", 1)
of_lax("cos cosh cospi erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite log1p log2p1", 1)
of_lax("logistic neg one_minus_square sign sin sinh sinpi square stop_gradient tan tanh", 1)
of_lax("real imag", 1)
of_lax("digamma lgamma log log2 rsqrt sqrt", 1, prepare=positive)
of_lax("acosh", 1, prepare=lambda x: x + 2.5)
of_lax("tanpi", 1, prepare=lambda x: x / 4)
of_lax("clz not population_count", 1, prepare=whole)
of_lax("add atan2 atan2pi complex max min mul sub", 2)
of_lax("div igamma igamma_grad_a igammac pow rem", 2, prepare=positive)
of_lax("zeta", 2, prepare=lambda x: x + 2.5)
of_lax("eq le_to lt_to ne", 2, prepare=coarse)
# JAX does not bind or does not compile these on complex numbers.
of_lax("eq_to ge gt le lt", 2, prepare=coarse, has_complex=False)
of_lax("and or xor", 2, prepare=whole)
of_lax("mulhi", 2, prepare=lambda x: whole(x) << 20)
of_lax("shift_left shift_right_arithmetic shift_right_logical", 2, prepare=lambda x: whole(x / 99))
of_lax("clamp fma fmuladd jaxkern_fma", 3)
case("add_any", lambda x, y, i, p: bound("add_any", x, y))
case("bitcast_convert_type", lambda x, y, i, p: lax.bitcast_convert_type(x, np.int64) % 1000)
case("conj", lambda x, y, i, p: lax.conj(x))
case("convert_element_type", lambda x, y, i, p: (
    x.astype(np.complex64).astype(np.complex128), (99 * x.real).astype(np.int8), x.real > 0))
case("integer_pow", lambda x, y, i, p: (x**5, x**-2), prepare=positive)
case("nextafter", lambda x, y, i, p: lax.nextafter(x, y) > x)
case("polygamma", lambda x, y, i, p: lax.polygamma(2.0, x), prepare=positive)
case("polynomial", lambda x, y, i, p: lax.polynomial(x, [y, x, y]))
case("reduce_precision", lambda x, y, i, p: lax.reduce_precision(x, 5, 7))
case("regularized_incomplete_beta", lambda x, y, i, p: lax.betainc(x, y, x / 3), prepare=positive)
case("round", lambda x, y, i, p: (lax.round(x), jnp.round(x)), prepare=lambda x: coarse(3 * x) / 2)
case("select_n", lambda x, y, i, p: lax.select(x.real > 0, x, y),
     lambda x, y, i, p: lax.select(i[0] % 2 == 0, x, y),
     lambda x, y, i, p: lax.select_n(jnp.broadcast_to(i % 3, x.shape), x, y, -x))

# Primitives that change nothing.
case("copy", lambda x, y, i, p: jnp.copy(x))
case("device_put", lambda x, y, i, p: jax.device_put((x, y)))
case("stage", lambda x, y, i, p: lax.stage(x))
case("name", lambda x, y, i, p: checkpoint_name(x, "kept"))
case("optimization_barrier", lambda x, y, i, p: lax.optimization_barrier((x, y, i)))
case("reshard", lambda x, y, i, p: bound("reshard", x, **dict.fromkeys(
    composites.keywords_of(PRIMITIVES["reshard"].impl)) | {"dst_sharding": jax.typeof(x).sharding}))

# Moves.
case("broadcast_in_dim", lambda x, y, i, p: lax.broadcast_in_dim(x[0], x.shape, range(last(x))),
     lambda x, y, i, p: jnp.broadcast_to(x, (2, *x.shape)).sum(0) + x[:1])
case("concatenate", lambda x, y, i, p: lax.concatenate([x, y], 0),
     lambda x, y, i, p: lax.concatenate([x[..., 1:], y[..., :1]], last(x)))
case("empty", lambda x, y, i, p: lax.empty(x.shape, x.dtype).at[p].set(x), has_complex=False)
case("empty2", lambda x, y, i, p: jnp.where(x == x, x, bound(
    "empty2", dtype=x.dtype, memory_space=jax.typeof(x).memory_space)), has_complex=False)
case("iota", lambda x, y, i, p: x * lax.broadcasted_iota(x.dtype, x.shape, 0),
     lambda x, y, i, p: i + lax.broadcasted_iota(np.int32, x.shape, last(x)), has_complex=False)
case("pad", lambda x, y, i, p: lax.pad(x, y.sum(), [(1, -1, 0)] * x.ndim),
     lambda x, y, i, p: lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * last(x) + [(2, 1, 1)]),
     lambda x, y, i, p: lax.pad(x, y.sum(), [(0, 1 - len(x), 1)] + [(0, 0, 0)] * last(x)))
case("reshape", lambda x, y, i, p: x.reshape(-1, 1).reshape(x.shape),
     lambda x, y, i, p: lax.reshape(x, (1, *x.shape), range(x.ndim)[::-1])[0],
     lambda x, y, i, p: jnp.stack([x, y]).reshape(*x.shape, 2).sum(-1))
case("rev", lambda x, y, i, p: x[::-1], lambda x, y, i, p: x[..., ::-1])
case("slice", lambda x, y, i, p: (x[1:], y[..., :-1]),
     lambda x, y, i, p: lax.slice_in_dim(jnp.concatenate([x, y]), 1, None, 2))
case("split", lambda x, y, i, p: lax.split(x, [1, len(x) - 1], last(x)),
     lambda x, y, i, p: jnp.split(jnp.concatenate([x, y]), 2))
case("squeeze", lambda x, y, i, p: (lax.squeeze(x[:, None], [1]), lax.squeeze(y[1:2], [0])))
case("stack", lambda x, y, i, p: lax.stack([x, y], 1).prod(1),
     lambda x, y, i, p: lax.stack([x[0], y[1], x[2]], 0))
case("tile", lambda x, y, i, p: lax.tile(x, [1] * last(x) + [2]),
     lambda x, y, i, p: lax.tile(x[:1], [len(x)] + [1] * last(x)))
case("transpose", lambda x, y, i, p: lax.transpose(x[None], range(x.ndim + 1)[::-1])[..., 0])
case("unstack", lambda x, y, i, p: lax.unstack(x[..., :3], last(x))[1:],
     lambda x, y, i, p: lax.unstack(jnp.stack([x, y]), 0))

# Traced positions. Twice an id may be out of range.
case("dynamic_slice", lambda x, y, i, p: lax.dynamic_index_in_dim(x, i[0], keepdims=False),
     lambda x, y, i, p: lax.dynamic_slice_in_dim(x, i[0], len(x) - 1, last(x)),
     lambda x, y, i, p: lax.dynamic_slice_in_dim(jnp.concatenate([x, y]), i[1], len(x)))
case("dynamic_update_slice", lambda x, y, i, p: lax.dynamic_update_slice_in_dim(x, y[:1], i[0], 0),
     lambda x, y, i, p: lax.dynamic_update_slice_in_dim(x, y[..., 1:], i[0] % 2, last(x)),
     lambda x, y, i, p: lax.dynamic_update_slice_in_dim(jnp.zeros_like(x), y[:2], i[0], 0),
     lambda x, y, i, p: lax.dynamic_update_slice_in_dim(x, y, i[0], 0))
case("gather", lambda x, y, i, p: x[i], lambda x, y, i, p: (x[..., p], i[i]),
     lambda x, y, i, p: x.at[2 * i].get(mode="fill", fill_value=3),
     lambda x, y, i, p: x[(i, p)[:x.ndim]], lambda x, y, i, p: x[:3][i % 3],
     lambda x, y, i, p: jnp.take_along_axis(x, jnp.broadcast_to(i, x.shape), 0))


def scatters(name, method, repeats):
    """Where ids repeat, only some kinds of scatter have one result, or a derivative."""
    def put(x, index, y, **options):
        return getattr(x.at[index], method)(y, unique_indices=not repeats, **options)

    def ids(i, p):
        return i if repeats else p

    case(name, lambda x, y, i, p: put(x, ids(i, p), y),
         lambda x, y, i, p: put(jnp.full_like(x[:4], method != "add"), ids(i, p), x),
         lambda x, y, i, p: (put(x, (..., 2 * ids(i, p)), y, mode="drop"), put(p, p, p)),
         lambda x, y, i, p: put(x, p[:2], y[:2]),
         lambda x, y, i, p: put(x, (ids(i, p), p)[:x.ndim], y if x.ndim == 1 else y[0]))


scatters("scatter", "set", repeats=False)
scatters("scatter-mul", "multiply", repeats=False)
for _name, _method in {"add": "add", "sub": "subtract", "min": "min", "max": "max"}.items():
    scatters(f"scatter-{_name}", _method, repeats=True)


def along_axes(name, function, **fields):
    """`function` takes `x`, `y` and an axis."""
    case(name, lambda x, y, i, p: function(x, y, 0), lambda x, y, i, p: function(x, y, last(x)),
         **fields)


_TOTALS = {"sum": lambda x: x, "prod": near_one, "max": lambda x: x, "min": lambda x: x}
for _name, _prepare in {**_TOTALS, "and": whole, "or": lambda x: x > 0.9, "xor": whole}.items():
    _f = getattr(lax, f"reduce_{_name}")
    along_axes(f"reduce_{_name}", lambda x, y, d, f=_f: (f(x, [d]), f(y, range(y.ndim))),
               prepare=_prepare)
for _name, _prepare in {**_TOTALS, "logsumexp": lambda x: x}.items():
    _f = getattr(lax, f"cum{_name}")
    along_axes(f"cum{_name}", lambda x, y, d, f=_f: (f(x, d), f(y, d, reverse=True)),
               prepare=_prepare, longest=folding.SUM_BLOCK**2 + 1)
along_axes("argmax", lambda x, y, d: lax.argmax(x, d, np.int32), prepare=coarse)
along_axes("argmin", lambda x, y, d: lax.argmin(x, d, np.int64), prepare=coarse)
along_axes("reduce", lambda x, y, d: lax.reduce(
    (x, y), (x.dtype.type(0), x.dtype.type(1)), lambda a, b: (a[0] + b[0], a[1] * b[1]), [d]),
    prepare=near_one, longest=sorting.MAX_SORTED)
case("sort", lambda x, y, i, p: lax.sort(x, 0),
     lambda x, y, i, p: lax.sort((coarse(x), x, y), last(x), is_stable=True)[1:],
     longest=sorting.MAX_SORTED + 1)
case("top_k", lambda x, y, i, p: lax.top_k(x, 2), lambda x, y, i, p: lax.top_k(x, len(x), axis=0),
     longest=sorting.MAX_SORTED + 1)
case("dot_general", lambda x, y, i, p: x @ y, lambda x, y, i, p: jnp.tensordot(x, y, (0, 0)),
     lambda x, y, i, p: lax.dot_general(x, y, ((range(1, x.ndim),) * 2, ((0,), (0,)))),
     lambda x, y, i, p: jnp.tensordot(x, y[:2], 0).sum(tuple(range(x.ndim, 2 * x.ndim))))
case("conv_general_dilated",
     lambda x, y, i, p: lax.conv(x[None, None], y[None, None][..., :3], [1] * x.ndim, "SAME")[0, 0],
     lambda x, y, i, p: lax.conv_general_dilated(
         z := x.reshape(len(x), 1, -1), y.ravel()[:2].reshape(1, 1, 2), [2], [(1, z.shape[2])], [1],
         [2])[:, 0])
case("reduce_window_sum", lambda x, y, i, p: lax.reduce_window(
    x, x.dtype.type(0), lax.add, [3] + [1] * last(x), [1] * x.ndim, "SAME"))


def pooled(x, start=-np.inf, op=lax.max, padding="SAME"):
    window, strides = [3] + [2] * last(x), [2] * x.ndim
    return lax.reduce_window(x, x.dtype.type(start), op, window, strides, padding)


def tied(x):
    """With padding at the start, XLA's forward mode may take another of equal entries than ours."""
    return pooled(x, padding=[(0, 1)] * x.ndim)


case("reduce_window_max", lambda x, y, i, p: pooled(x))
case("reduce_window_min",
     lambda x, y, i, p: pooled(x, np.inf, lax.min))
case("select_and_gather_add", lambda x, y, i, p: jax.jvp(tied, [jnp.round(x)], [y])[1])
case("select_and_scatter_add",
     lambda x, y, i, p: jax.vjp(tied, jnp.round(x))[1](tied(y))[0])


def matrix(x):
    """Well conditioned, with its eigenvalues apart. A vector's entries are paired to make one."""
    x = x if x.ndim == 2 else jnp.sin(3 * x[:, None] + x * x)
    return x / len(x) + np.diag(2.0 + 2 * np.arange(len(x))) / len(x) ** 0.5


def of_matrices(name, *functions):
    case(name, *functions, prepare=matrix, longest=linalg.MAX_ORDER + 1)


def squares(arrays):
    """A vector's sign is free."""
    return [x * x for x in arrays]


_la = lax.linalg
of_matrices("cholesky", lambda x, y, i, p: _la.cholesky(x))
of_matrices("eigh", lambda x, y, i, p: squares(_la.eigh(x)))
of_matrices("svd", lambda x, y, i, p: squares(_la.svd(x, full_matrices=False)))
of_matrices("qr", lambda x, y, i, p: _la.qr(x, full_matrices=False))
of_matrices("geqrf", lambda x, y, i, p: jnp.linalg.qr(x, "raw"))
of_matrices("householder_product", lambda x, y, i, p: _la.householder_product(x / 99, y[0] / 9))
of_matrices("ormqr", lambda x, y, i, p: _la.ormqr(z := x / 99, z[0], y))
of_matrices("lu", lambda x, y, i, p: _la.lu(x[p]))
of_matrices("triangular_solve", lambda x, y, i, p: _la.triangular_solve(x, y, left_side=True),
            lambda x, y, i, p: _la.triangular_solve(x, y, lower=True, transpose_a=True))
case("lu_pivots_to_permutation", lambda x, y, i, p: _la.lu_pivots_to_permutation(i, len(i)),
     longest=sorting.MAX_SORTED)
case("tridiagonal_solve", lambda x, y, i, p: _la.tridiagonal_solve(
    x.at[..., 0].set(0), y + 4, x.at[..., -1].set(0), x[..., None])[..., 0])


def counted(step, x, count):
    return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, step(*c)), (0, x))[1]


# Loops and branches.
case("scan", lambda x, y, i, p: lax.scan(lambda c, r: (c / 2 + r[0] * r[1], c), y[0], (x, y)),
     lambda x, y, i, p: lax.scan(lambda c, _: ((c[1], c[0] * y), None), (x, y), length=5)[0],
     lambda x, y, i, p: lax.scan(lambda c, r: (c / 2 + r * y, c[0]), x, x, reverse=True),
     lambda x, y, i, p: lax.scan(lambda c, k: (c.at[k].set(c[k - 1] / 2 + y[k]), c[0]), x, i),
     lambda x, y, i, p: lax.fori_loop(0, 3, lambda _, c: c.T - c.mean(0) * y, x),
     longest=sorting.MAX_SORTED)
case("while", lambda x, y, i, p: counted(lambda k, c: c * y + x, x, i[0] % 4),
     lambda x, y, i, p: counted(lambda k, c: c.at[i[k]].add(c[k] * y[0]), x, i[0] % 4),
     lambda x, y, i, p: lax.while_loop(lambda c: abs(c * y).max() > 0.1, lambda c: c / 2, x),
     lambda x, y, i, p: jax.vmap(lambda x, n: counted(lambda k, c: c * x, x, n))(x, i % 4))
case("cond", lambda x, y, i, p: lax.cond(i[0] % 2 == 0, jnp.multiply, lambda x, y: y.T, x, y),
     lambda x, y, i, p: lax.cond(
         i[0] % 2 == 0, lambda: (x.at[i[1]].set(y[0]), x), lambda: (y, x.at[0].add(1))),
     lambda x, y, i, p: lax.switch(i[0] % 3, [jnp.exp, lambda x: x - y.sum(), jnp.flip], x))
case("platform_index", lambda x, y, i, p: lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin),
     has_complex=False)


def checked(x, y, i, p):
    """Its check never fires."""
    def call_back():
        # Under jax.vmap it does run, on a thread that has no 64-bit types.
        flags = jax.ShapeDtypeStruct(x.shape, bool)
        return x * jax.pure_callback(
            np.isnan, flags, lax.stop_gradient(x), vmap_method="expand_dims")

    return lax.cond(i[0] < 0, call_back, lambda: x * y)


case("pure_callback", checked)
case("jaxkern_stopped", checked, has_complex=False)


def mixed(x, y):
    return x * y.T + x.sum(0)


def by_jaxpr(name):
    """No public function binds these."""
    def function(x, y, i, p):
        jaxpr = jax.make_jaxpr(lambda x, y: [mixed(x, y)])(x, y)
        params = {"call_jaxpr": jaxpr.jaxpr if name == "call" else jaxpr}
        return bound(name, x, y, **PRIMITIVES[name].get_bind_params(params))

    case(name, function)


def whole_function(x, y, i, p):
    """JAX 0.10 has it only for the next form of `custom_vjp`."""
    from jax._src import hijax

    return with_vjp(hijax.custom_vjp3)(x, y)


def with_vjp(custom_vjp):
    """The rules here are not the true derivatives, so that one that is lost shows."""
    function = custom_vjp(lambda x, y: mixed(x, y))
    function.defvjp(lambda x, y: (mixed(x, y), (x, y)), lambda kept, g: (g * kept[1], 3 * g))
    return function


with_jvp = jax.custom_jvp(lambda x, y: mixed(x, y))
with_jvp.defjvp(lambda xs, ts: (mixed(*xs), ts[0] * xs[1] + 3 * ts[1]))
with_vmap = jax.custom_batching.sequential_vmap(mixed)

# Calls.
for _name in ("call", "closed_call", "eval_jaxpr"):
    by_jaxpr(_name)
case("jit", lambda x, y, i, p: jax.jit(mixed)(x, y))
case("remat2", lambda x, y, i, p: jax.checkpoint(mixed)(x, y))
case("custom_jvp_call", lambda x, y, i, p: with_jvp(x, y))
case("custom_vjp_call", lambda x, y, i, p: with_vjp(jax.custom_vjp)(x, y))
case("call_hi_primitive", whole_function)
case("custom_vmap_call", lambda x, y, i, p: with_vmap(x, y))
case("custom_linear_solve", lambda x, y, i, p: lax.custom_linear_solve(
    lambda v: v * x, y, lambda _, v: v / x, symmetric=True), prepare=positive)
case("jaxkern", lambda x, y, i, p: jk.elementwise(lambda a, b: a * jnp.sin(b))(x, y),
     lambda x, y, i, p: jk.rowwise(lambda a, b: a * b.sum())(x, y, axis=0),
     lambda x, y, i, p: jk.vmap(lambda a, b: a * b.sum())(x, y))
case("jaxkern_fused", lambda x, y, i, p: jk.fuse(mixed)(x, y))


def key(i):
    return random.key(i[0])


def keys(i):
    return jax.vmap(random.key)(i)


def draws(keys):
    return jax.vmap(random.uniform)(keys)


def of_keys(name, *functions, **fields):
    case(name, *functions, has_complex=False, **fields)


of_keys("random_seed", lambda x, y, i, p: draws(keys(i)))
of_keys("random_bits", lambda x, y, i, p: random.uniform(key(i), x.shape),
        lambda x, y, i, p: random.bits(key(i), x.shape, np.uint8))
of_keys("iota_2x32_shape", lambda x, y, i, p: random.bits(key(i), x.shape, np.uint16))
of_keys("random_split", lambda x, y, i, p: draws(random.split(key(i), len(x))))
of_keys("random_fold_in", lambda x, y, i, p: draws(jax.vmap(random.fold_in)(keys(i), i)))
of_keys("random_clone", lambda x, y, i, p: draws(random.clone(keys(i))))
of_keys("random_unwrap", lambda x, y, i, p: random.key_data(keys(i))[:, 1])
of_keys("random_wrap", lambda x, y, i, p: draws(
    random.wrap_key_data(jnp.stack([i, p], 1).astype(np.uint32))))
of_keys("threefry2x32", lambda x, y, i, p: [z >> 20 for z in bound("threefry2x32", x, x, y, x)],
        prepare=lambda x: whole(x).astype(np.uint32))
of_keys("random_gamma", lambda x, y, i, p: random.gamma(key(i), x), prepare=positive,
        longest=sorting.MAX_SORTED)
of_keys("random_gamma_grad", lambda x, y, i, p: bound("random_gamma_grad", x, y),
        prepare=positive)
of_keys("random_poisson", lambda x, y, i, p: random.poisson(key(i), x), prepare=positive,
        longest=sorting.MAX_SORTED)
# fmt: on
