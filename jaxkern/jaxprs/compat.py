"""Every difference between the supported JAX versions, and all that JAX keeps private."""

import importlib
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, take_current_trace
from jax.extend.random import threefry_prng_impl

DceRule = Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]

# The parameters that say how a scan's operands divide. JAX 0.11 gives them as trees.
SCAN_STRUCTURE = ("num_consts", "num_carry", "ft_in", "ft_out")
# From JAX 0.11 some functions, such as ldexp, stay whole until lowering, inside this primitive.
WHOLE_FUNCTION = "call_hi_primitive"
# The linear half of a custom_vjp, which can only be transposed.
ONLY_TRANSPOSABLE = ("custom_lin", "call_hi_primitive_linearized")
# Primitives that only call a jaxpr once differentiation is over, with their parameters. One of
# those holds the jaxpr, and the others do not change its values.
CALLS: dict[str, tuple[str, ...]] = {
    "jit": (
        *("jaxpr", "name", "inline", "keep_unused", "donated_invars", "compiler_options_kvs"),
        *("in_shardings", "out_shardings", "in_layouts", "out_layouts", "ctx_mesh"),
    ),
    "call": ("call_jaxpr", "name"),
    "closed_call": ("call_jaxpr", "name"),
    "eval_jaxpr": ("call_jaxpr", "jaxpr", "name"),
    "remat2": ("jaxpr", "prevent_cse", "differentiated", "policy"),
    "custom_jvp_call": ("call_jaxpr", "jvp_jaxpr_fun", "num_consts", "symbolic_zeros"),
    "custom_vjp_call": (
        *("call_jaxpr", "fwd_jaxpr_thunk", "num_consts", "bwd", "out_trees", "symbolic_zeros"),
    ),
}
# Primitives that a derivative replaces by the user's own rule, primal result included.
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call", WHOLE_FUNCTION)
# What `checkify` does with each primitive. It has no public way to add one.
CHECKIFY_RULES = importlib.import_module("jax._src.checkify").error_checks
# The traces that `run_at_once` has marked.
_UNSTAGED: weakref.WeakSet[Any] = weakref.WeakSet()


def is_eager() -> bool:
    """Whether no transformation is under way, so that every operation runs at once."""
    with take_current_trace() as trace:
        return type(trace).__name__ == "EvalTrace"


def is_staged() -> bool:
    """Whether operations are recorded, as by `jit`. Under `grad` and `vmap` alone they are run."""
    trace: Any
    with take_current_trace() as trace:
        while type(trace).__name__ in ("BatchTrace", "JVPTrace", "LinearizeTrace"):
            trace = trace.parent_trace
        return type(trace).__name__ != "EvalTrace" and trace not in _UNSTAGED


def run_at_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that is traced only to be run. Inside it, `is_staged` stays as it is now."""

    def marking(*args: Any) -> Any:
        with take_current_trace() as trace:
            _UNSTAGED.add(trace)
        return function(*args)

    return function if is_staged() else marking


def is_of_this_trace(x: Any) -> bool:
    """Whether it is a tracer of the innermost transformation."""
    if not isinstance(x, jax.core.Tracer):
        return False
    with take_current_trace() as trace:
        return x._trace is trace


def dce_rule(rule: DceRule) -> Callable[..., Any]:
    """JAX 0.12 passes the live inputs between the two arguments."""
    return lambda used, *rest: rule(used, rest[-1])


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants and carries."""
    if "ft_in" in params:
        constants, carries, _ = params["ft_in"].unpack()
        return len(constants), len(carries)
    return params["num_consts"], params["num_carry"]


def is_custom_vjp(eqn: JaxprEqn) -> bool:
    """With `jax_custom_vjp3` it is a `WHOLE_FUNCTION`, which each `jax.vmap` wraps."""
    whole: Any = eqn.params.get("_prim")
    while type(whole).__name__ == "VmapOf":
        whole = whole.prim
    return type(whole).__name__ == "CustomVJPTraced" or eqn.primitive.name == "custom_vjp_call"


def has_only_vjp(eqn: JaxprEqn) -> bool:
    """Before JAX 0.12, only `jax.vjp` itself goes through a mapped rule of `jax_custom_vjp3`."""
    is_mapped = type(eqn.params.get("_prim")).__name__ == "VmapOf"
    return is_mapped and jax.__version_info__ < (0, 12) and is_custom_vjp(eqn)


def has_named_axes() -> bool:
    """Whether a `vmap` or a `shard_map` around this call has an axis for collectives to name."""
    return bool(importlib.import_module("jax._src.core").get_axis_env().axis_sizes)


def is_collective(eqn: JaxprEqn) -> bool:
    """Some, such as `ppermute`, declare no effect."""
    effects = (type(x).__name__ for x in eqn.effects)
    return "axis_name" in eqn.params or "NamedAxisEffect" in effects


def definition(eqn: JaxprEqn) -> Callable[..., Any]:
    """The body of a `WHOLE_FUNCTION`."""
    primitive: Any = eqn.primitive
    return lambda *args: primitive.to_lojax(*args, **eqn.params)


def random_bits(words: Any, width: int, shape: tuple[int, ...], streams: int) -> Any:
    """From JAX 0.12 one call may give several arrays, and no public function does that on words."""
    if streams == 1:
        return threefry_prng_impl.random_bits(words, width, shape)
    prng = importlib.import_module("jax._src.random.prng")
    return prng._call_impl_random_bits(threefry_prng_impl, words, width, shape, streams)


def gamma_sampler() -> Callable[..., Any]:
    """What `random_gamma` lowers to. It is private, but only it draws the same numbers."""
    core = importlib.import_module("jax._src.random.core")
    return getattr(core, "_gamma_impl_local", None) or core._gamma_impl


def poisson_sampler() -> Callable[..., Any]:
    """The same for `random_poisson`, which is a primitive from JAX 0.12."""
    return importlib.import_module("jax._src.random.core")._poisson_impl_local


def gamma_slope() -> Callable[..., Any]:
    """The same for `random_gamma_grad`."""
    return importlib.import_module("jax._src.lax.special").random_gamma_grad


def closed(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """The two are one class from JAX 0.11."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def being_lowered() -> list[Jaxpr]:
    """The jaxprs around a lowering rule, outermost first. JAX does not hand them to the rule."""
    frames = (x for x, _ in traceback.walk_stack(None) if x.f_code.co_name == "jaxpr_subcomp")
    return [x.f_locals["jaxpr"] for x in frames if "jaxpr" in x.f_locals][::-1]
