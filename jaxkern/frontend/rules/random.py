"""Keys and random bits. What makes bits of a key is JAX's own code, so they are JAX's own bits."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.extend.random import threefry_prng_impl

from jaxkern import jaxprs
from jaxkern.frontend import axes, elements, rows
from jaxkern.frontend.arrays import Array, Filled
from jaxkern.frontend.elements import THREEFRY, Element, Pair, parts
from jaxkern.frontend.passages import Axis
from jaxkern.frontend.registry import AlongRow, Rule, register
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step
from jaxkern.ir import indices
from jaxkern.ir.indices import Index
from jaxkern.ir.ops import U32
from jaxkern.jaxprs import compat


def _wrap(scope: Scope, step: Step, words: Array) -> Array:
    def entry(index: Index) -> Element:
        return Pair(*(parts(words.at((*index, k)))[0] for k in range(2)))

    return scope.array(step.output, entry, cost=0)


def _unwrap(scope: Scope, step: Step, keys: Array) -> Array:
    def entry(index: Index) -> Element:
        word = indices.node(scope.b, index[-1])
        return elements.select_n(scope.b, word, *parts(keys.at(index[:-1])))

    return scope.array(step.output, entry, cost=0)


def _words_links(step: Step) -> Iterator[list[Axis]]:
    keys, words = sorted((*step.inputs, *step.outputs), key=lambda x: x.ndim)
    return axes.axes_besides(keys.ndim, words, keys)


def _counter(scope: Scope, step: Step) -> list[Array]:
    """The high and the low word of each entry's flat position, which is less than 2**31."""
    b, (high, low), shape = scope.b, step.outputs, tuple(step.params["shape"])

    def entry(index: Index) -> Element:
        if low.row is not None:
            index = indices.replaced(index, low.row, rows.position(scope))
        return b.cast(indices.node(b, indices.ravel(b, index, shape)), U32)

    return [Filled(high.shape, U32, b.const(0, U32)), scope.formula(low, entry)]


def _refuse_long_draw(step: Step) -> str | None:
    count = math.prod(step.params["shape"])
    return f"it draws {count:,} random numbers at once" if count >= 2**31 else None


def _wrapped(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _on_each(function: Callable[..., Any], *args: Any) -> Any:
    """Maps a function of scalars over arrays that broadcast."""
    shape = jnp.broadcast_shapes(*(x.shape for x in args))
    for _ in shape:
        function = jax.vmap(function)
    return function(*(jnp.broadcast_to(x, shape) for x in args))


def _seed(seeds: Any, *, impl: Any) -> Any:
    return _on_each(lambda seed: _wrapped(threefry_prng_impl.seed(seed)), seeds)


def _split(keys: Any, *, shape: tuple[int, ...]) -> Any:
    return _on_each(
        lambda k: _wrapped(threefry_prng_impl.split(jax.random.key_data(k), shape)), keys
    )


def _fold_in(keys: Any, data: Any) -> Any:
    def fold(key: Any, x: Any) -> Any:
        return _wrapped(threefry_prng_impl.fold_in(jax.random.key_data(key), x))

    return _on_each(fold, keys, data)


def _bits(keys: Any, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1) -> Any:
    return _on_each(
        lambda k: compat.random_bits(jax.random.key_data(k), bit_width, shape, num_streams), keys
    )


def _gamma(keys: Any, a: Any, *, log_space: bool) -> Any:
    return compat.gamma_sampler()(keys, a, log_space=log_space)


def _poisson(keys: Any, rates: Any, *, dtype: Any) -> Any:
    return compat.poisson_sampler()(keys, rates, dtype=dtype)


def _gamma_slope(eqn: JaxprEqn) -> ClosedJaxpr:
    with jaxprs.standard_settings(jaxprs.has_64_bits([jaxprs.type_of(eqn.outvars[0]).dtype])):
        function = functools.partial(_on_each, compat.gamma_slope())
        return jaxprs.trace(function, [x.aval for x in eqn.invars])


def _key_axes(step: Step) -> Iterator[list[Axis]]:
    """Along any other axis, the draws share a key, and depend on their positions."""
    return axes.same_axes(*step.inputs, *step.outputs)


def _inlined(
    function: Callable[..., Any], names: tuple[str, ...], eqn: JaxprEqn
) -> ClosedJaxpr | None:
    """None for another generator, whose dtype then gives the cause of the fallback."""
    dtypes = [jaxprs.type_of(x).dtype for x in (*eqn.invars, *eqn.outvars)]
    if THREEFRY not in dtypes:
        return None
    params = {name: eqn.params[name] for name in names if name in eqn.params}
    with jaxprs.generator_of(eqn), jaxprs.standard_settings(jaxprs.has_64_bits(dtypes)):
        return jaxprs.trace(functools.partial(function, **params), [x.aval for x in eqn.invars])


def equal_keys(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The form of `eq` or `ne`, if it compares keys."""
    if jaxprs.type_of(eqn.invars[0]).dtype != THREEFRY:
        return None

    def compare(*keys: Any) -> Any:
        same = jnp.equal(*map(jax.random.key_data, keys)).all(-1)
        return same if eqn.primitive.name == "eq" else ~same

    return jaxprs.trace(compare, [x.aval for x in eqn.invars])


register("random_wrap", Rule(_wrap, ("impl",), links=_words_links, along_row=AlongRow.PULLS))
register("random_gamma_grad", Rule(inline=_gamma_slope))
register("random_unwrap", Rule(_unwrap, links=_words_links, along_row=AlongRow.PULLS))
register(
    "iota_2x32_shape",
    Rule(_counter, ("shape",), _refuse_long_draw, links=lambda step: axes.same_axes(*step.outputs)),
)
_INLINED: list[tuple[str, Callable[..., Any], tuple[str, ...]]] = [
    ("random_seed", _seed, ("impl",)),
    ("random_split", _split, ("shape",)),
    ("random_fold_in", _fold_in, ()),
    ("random_bits", _bits, ("bit_width", "shape", "num_streams")),
    ("random_gamma", _gamma, ("log_space",)),
    ("random_poisson", _poisson, ("dtype",)),
]
for _name, _function, _params in _INLINED:
    _inline = functools.partial(_inlined, _function, _params)
    _links = _key_axes if _function in (_gamma, _poisson) else lambda step: ()
    register(_name, Rule(params=_params, inline=_inline, links=_links))
