"""Decides where half types are rounded. Everywhere else they are computed in float32.

A value is rounded at a cast to its type, at a loop's carry, and where its bits are read. It must
also equal itself on every path: if `y` is rounded on the way to `z`, then `y == z` must hold. So a
value that is rounded anywhere is rounded where it is made, for all its readers.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax.numpy as jnp

from jaxkern import compat, errors
from jaxkern.frontend import jaxprs
from jaxkern.frontend.elements import is_half
from jaxkern.frontend.steps import Block, Step, Var

_REDUCTIONS_FILE = inspect.unwrap(jnp.sum).__code__.co_filename
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to")


def mark_rounding(
    block: Block, every_cast: bool, reads_bits: Callable[[Step], bool] = lambda _: False
) -> None:
    """Sets `Var.rounds`. `reads_bits` names more steps that need their operands rounded."""
    steps = list(block.every_step())
    if not any(is_half(x.dtype) for step in steps for x in step.outputs):
        return
    sources: dict[Var, Sequence[Var]] = {}
    for step in steps:
        if step.rule and not reads_bits(step):
            sources.update(step.rule.sources(step))
    made = {x for step in steps for x in step.outputs if is_half(x.dtype)}

    def origins(variables: Iterable[Var]) -> Iterator[Var]:
        """The results of arithmetic whose values these variables may hold."""
        seen, stack = set(), list(variables)
        while stack:
            if (var := stack.pop()) not in seen:
                seen.add(var)
                stack.extend(sources.get(var, ()))
                if var in made and var not in sources:
                    yield var

    wanted = list(_cast_values(steps, every_cast))
    for step in steps:
        if reads_bits(step) or (step.rule and step.rule.is_bit_exact):
            wanted += step.inputs + step.outputs
        wanted += [x for x in _carries(step) if is_half(x.dtype)]
    for var in origins(wanted):
        var.rounds = True
    compared = [list(origins(x.inputs)) for x in steps if x.name in _COMPARISONS]
    while mixed := [group for group in compared if len({x.rounds for x in group}) > 1]:
        for var in itertools.chain(*mixed):
            var.rounds = True


def _cast_values(steps: Sequence[Step], every_cast: bool) -> Iterator[Var]:
    """Those around each cast that rounds, and the result of a reduction given a half `dtype=`."""
    widened, asked = set[Var](), set[Var]()
    for step in steps:
        variables = step.inputs + step.outputs
        is_near = any(is_half(x.dtype) or x in widened for x in variables)
        if every_cast or not is_near or not _is_in_reduction(step):
            yield from variables if _narrows(step) else ()
        elif not asked.isdisjoint(step.inputs) or _narrows_an_array(step, widened):
            asked.update(step.outputs)
            yield from variables
        else:
            widened.update(x for x in step.outputs if not is_half(x.dtype))


def _narrows_an_array(step: Step, widened: set[Var]) -> bool:
    given = zip(step.inputs, map(jaxprs.type_of, step.eqn.invars), strict=True)
    return _narrows(step) and any(
        x.shape and x not in widened and not t.weak_type for x, t in given
    )


def _narrows(step: Step) -> bool:
    """Whether it makes a half type out of others, as a cast does."""
    made = {x.dtype for x in step.outputs if is_half(x.dtype)}
    return not step.bodies and bool(made - {x.dtype for x in step.inputs})


def _is_in_reduction(step: Step) -> bool:
    """`jnp.sum` widens, adds and narrows. Only its place tells that cast from one of the user's."""
    frames = itertools.takewhile(lambda x: errors.is_ours(x.path), jaxprs.frames_of(step.eqn))
    return any(frame.path == _REDUCTIONS_FILE for frame in frames)


def _carries(step: Step) -> Sequence[Var]:
    if step.name == "scan" and step.bodies:
        return step.outputs[: compat.scan_counts(step.params)[1]]
    return step.outputs if step.name == "while" else ()
