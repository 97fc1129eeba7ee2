"""One item's call of a function, as a kernel whose domain has no axis yet.

The twins run this under `jax.vmap`, which checks the axes, and adds each to the kernel's domain.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxkern import config, cpu, fusion, gpu, jaxprs, primitive
from jaxkern.errors import ByDesign, Unsupported
from jaxkern.frontend import products, sharing, steps
from jaxkern.frontend.batches import Batch
from jaxkern.frontend.program import Call, Origin
from jaxkern.frontend.repeats import Repeats
from jaxkern.frontend.rules.reductions import product_sides
from jaxkern.frontend.trace import Trace, item_type, program_of, trace
from jaxkern.ir.builder import MAX_OPERATIONS, TooLarge
from jaxkern.jaxprs import compat, dependence, slicing
from jaxkern.primitive import eager
from jaxkern.schedule.price import library, xla

OutAxes = Sequence[int | None]

# With fewer items than this, a loop's shared part costs no more in each vector than once.
_WORTH_SPLITTING_LOOPS = 32
# The steps of up to so many items fit in the cache.
_FEW_ITEMS = 256


@dataclasses.dataclass(frozen=True)
class Item:
    """What is known of the mapping around a call.

    Attributes:
      count: how many items there are, if that is known.
      out_axes: from the tree of the results to the position of the mapped axis in each, or None
        where there is none.
      is_eager: no transformation is under way but the mapping itself.
      floats: as in `eager.run`.
    """

    origin: Origin
    count: int | None = None
    out_axes: Callable[[Any], OutAxes] = lambda tree: [0] * tree.num_leaves
    is_eager: bool = False
    floats: Sequence[float] = ()

    def call(self, function: Callable[..., Any], mapped: Sequence[Any]) -> Any:
        """`function` takes the mapped arrays. Whatever else it reads is shared."""
        backend = config.current_backend()
        if self.count == 0:
            return function(*mapped)
        if backend == "xla":
            primitive.fall_back(self.origin, backend, ByDesign('backend("xla") is set', "unset it"))
            return function(*mapped)
        found = _traced(function, mapped)
        if isinstance(found, Unsupported):
            # Any fault of the function's own is raised here, as under jax.vmap.
            results = function(*mapped)
            primitive.fall_back(self.origin, backend, found)
            return results
        axes = tuple(self.out_axes(found.result_tree))

        def compiled(function: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
            return self._results(function, trace(function, _types(args)), args, axes, backend)

        if self.is_eager and not found.error:
            settings = self.count, axes, backend
            results = eager.run(
                self.origin.name, settings, found.jaxpr, mapped, compiled, self.floats
            )
        else:
            results = self._results(function, found, mapped, axes, backend)
        return jax.tree.unflatten(found.result_tree, results)

    def _results(
        self,
        function: Callable[..., Any],
        found: Trace,
        mapped: Sequence[Any],
        axes: OutAxes,
        backend: str,
    ) -> list[Any]:
        plainly = functools.partial(_plainly, function, found, mapped)
        try:
            results = self._natively(found, mapped, axes, backend)
        except Unsupported as error:
            primitive.fall_back(self.origin, backend, error)
            return plainly()
        if results is None:
            return fusion.run(self.origin, backend, jaxprs.trace_in_place(plainly, [])[0], ())
        return results

    def _natively(
        self, found: Trace, mapped: Sequence[Any], axes: OutAxes, backend: str
    ) -> list[Any] | None:
        """Gives None if `fuse` is to have the batched program."""
        if found.error and backend == "auto" and _only_watches(found.jaxpr):
            return None
        if found.error:
            raise found.error
        if Repeats(found.jaxpr.jaxpr).size > MAX_OPERATIONS:
            raise TooLarge
        jaxpr, others = self._opened(found)
        args = [*mapped, *others]
        is_mapped = [i < len(mapped) for i in range(len(args))]

        splits_loops = self.count is None or self.count >= _WORTH_SPLITTING_LOOPS
        split = sharing.Split(jaxpr, is_mapped, self._alone if splits_loops else None)
        own = split.own()
        self._check_shapes(own)
        if _is_better_fused(own, self.count or 1, split.is_mapped, backend):
            return None
        if cause := steps.why_not(own):
            raise cause
        operands, shared = split.shared(args)
        leads = [
            (axis or 0) % (aval.ndim + 1)
            for axis, aval in zip(compress(axes, split.is_own), own.out_avals, strict=True)
        ]
        parts = iter(shared), iter(self._bind(own, operands, leads, backend) if leads else ())
        results = [next(parts[is_own]) for is_own in split.is_own]
        unmapped = [
            axis is None and is_own for axis, is_own in zip(axes, split.is_own, strict=True)
        ]
        if not any(unmapped):
            return results
        # A loop's counter needs no mapped axis, but comes out of one equation with what does.
        given = zip(results, unmapped, dependence.outputs(jaxpr, is_mapped), strict=True)
        return [primitive.of_any_item(x) if flag and not varies else x for x, flag, varies in given]

    def _opened(self, found: Trace) -> tuple[ClosedJaxpr, list[Any]]:
        """The jaxpr with what may change from call to call as its last inputs, and their values."""
        consts, is_staged = found.jaxpr.consts, compat.is_staged()
        passed = tuple(
            isinstance(x, jax.core.Tracer) or found.is_tied or not is_staged for x in consts
        )
        jaxpr, values = found.opened(passed), list(compress(consts, passed))
        if is_staged or found.is_tied:
            return jaxpr, values
        jaxpr, numbers = eager.taking_numbers(self.origin.name, jaxpr, self.floats)
        # The user may change an array of NumPy's before a derivative reads it.
        return jaxpr, [jnp.array(x) if isinstance(x, np.ndarray) else x for x in values] + numbers

    def _check_shapes(self, jaxpr: ClosedJaxpr) -> None:
        sizes = (n for aval in (*jaxpr.in_avals, *jaxpr.out_avals) for n in aval.shape)
        if not all(isinstance(n, int) for n in sizes):
            raise ByDesign(
                "its items have a symbolic shape", "compile it in the process that runs it"
            )

    def _bind(
        self, jaxpr: ClosedJaxpr, operands: Sequence[Any], leads: Sequence[int], backend: str
    ) -> list[Any]:
        call = Call.of(program_of(self.origin, jaxpr), (), (), backend)
        operands = [primitive.whole(x) for x in operands]
        return primitive.run(call.replace(result_leads=tuple(leads)), operands, None)

    def _alone(self, function: Callable[[], Any]) -> Any:
        """The shared part of a loop is as slow in XLA as the whole was."""
        found = trace(function, [])
        (jaxpr, operands), backend = self._opened(found), config.current_backend()
        if (
            not jaxpr.out_avals
            or steps.why_not(jaxpr)
            or _is_better_fused(jaxpr, 1, [True] * len(operands), backend)
        ):
            results = _plainly(function, found, [])
        else:
            results = self._bind(jaxpr, operands, [0] * len(jaxpr.out_avals), backend)
        return jax.tree.unflatten(found.result_tree, results)


def _plainly(function: Callable[..., Any], found: Trace, args: Sequence[Any]) -> list[Any]:
    """The jaxpr lacks the casts that JAX adds on a mesh, so there the function is traced anew."""
    if jax.sharding.get_abstract_mesh().empty:
        return jaxprs.run(found.jaxpr, args)
    return jax.tree.leaves(function(*args))


def _only_watches(jaxpr: ClosedJaxpr) -> bool:
    """Whether its only effects are debug callbacks on shared values, as in a check of the input."""
    jaxpr = slicing.without_jits(jaxpr)
    own = slicing.reached(jaxpr, jaxpr.jaxpr.invars)
    bound = list(filter(jaxprs.is_bound_to_its_place, jaxpr.jaxpr.eqns))
    return bool(bound) and all(
        x.primitive.name == "debug_callback" and own.isdisjoint(slicing.variables(x.invars))
        for x in bound
    )


def _is_better_fused(jaxpr: ClosedJaxpr, items: int, mapped: Sequence[bool], backend: str) -> bool:
    """Whether `fuse` should have the batched program, as it can leave single steps to XLA."""
    names = {x.primitive.name for x in jaxprs.equations(jaxpr.jaxpr)}
    if backend != "auto" or names.isdisjoint(library.NAMES):
        return False
    block, on_cpu = xla.Opener(rounds=False).block(jaxpr, ()), jax.default_backend() == "cpu"
    batch = Batch.through(block, (items,), ([0] * flag for flag in mapped))
    every = list(block.every_step())
    if library.has_any(every, batch, (cpu if on_cpu else gpu).launcher.prices.LIBRARY):
        return True
    # A recurrent net of few items had better keep its steps for a gradient than take them again.
    thin = (x for x in every if x.name == "dot_general" and products.is_thin(*product_sides(x)))
    is_shared = any(not batch.of(max(x.inputs, key=lambda y: y.size)) for x in thin)
    is_recurrent = on_cpu and is_shared and items <= _FEW_ITEMS and jaxprs.has_loops(jaxpr)
    return is_recurrent and bool(products.thin_work(block))


def _types(mapped: Sequence[Any]) -> list[Any]:
    return [item_type(x, jnp.shape(x)) for x in mapped]


def _traced(function: Callable[..., Any], mapped: Sequence[Any]) -> Trace | Unsupported:
    if not all(isinstance(x, jax.Array | np.ndarray | np.generic) for x in mapped):
        return Unsupported("it is mapped over something that is no array", "map over arrays")
    try:
        return trace(compat.run_at_once(function), _types(mapped))
    except Warning:
        raise
    except Exception as error:
        # Outside jit, jax.vmap computes with shared arrays at once, so Python can use their values.
        return Unsupported(
            "it needs the concrete value of something that it computes, or gives something that is "
            f"no array ({type(error).__name__})",
            "compute that value before the call",
        )
