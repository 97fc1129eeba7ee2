"""Decides where half types are rounded. Everywhere else they are computed in float32.

Under `vmap`, `vectorize` and `fuse` each operation takes rounded operands, as in JAX. In any kernel
a value is rounded at a cast to its type, at a loop's carry, and where its bits are read. It must
also equal itself on every path: if `y` is rounded on the way to `z`, then `y == z` must hold. So a
value that is rounded anywhere is rounded where it is made, for all its readers.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jaxkern.errors import Unsupported
from jaxkern.frontend.elements import is_half
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.jaxprs import compat

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to")
# A table's gradient goes through these as a few terms. Rounding it would touch every entry.
_GATHER_TERMS = ("add_any", "reshape", "squeeze", "transpose")


def mark_rounding(block: Block, reads_bits: Callable[[Step], bool] = lambda _: False) -> None:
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
        return (x for x in _passed_on(variables, sources) if x in made and x not in sources)

    wanted: list[Var] = []
    for step in steps:
        if reads_bits(step) or _narrows(step) or (step.rule and step.rule.is_bit_exact):
            wanted += step.inputs + step.outputs
        elif step.rounds and step.name not in _GATHER_TERMS:
            wanted += step.inputs
        # `jnp.sum` ends in a cast, unless it is given a half `dtype=`. Both forms round.
        wanted += step.outputs if step.name in ("reduce_sum", "reduce_prod") else ()
        wanted += [x for x in _carries(step) if is_half(x.dtype)]
    for var in origins(wanted):
        var.rounds = True
    compared = [list(origins(x.inputs)) for x in steps if x.name in _COMPARISONS]
    while mixed := [group for group in compared if len({x.rounds for x in group}) > 1]:
        for var in itertools.chain(*mixed):
            var.rounds = True


def check_bits(block: Block) -> None:
    """Raises `Unsupported` if a half type only carries integers. Float32 would change a NaN's."""
    steps = list(block.every_step())
    casts = [x for x in steps if x.name == "bitcast_convert_type"]
    if packed := {x.output for x in casts if is_half(x.output.dtype)}:
        sources = dict(pair for step in steps if step.rule for pair in step.rule.sources(step))
        if not packed.isdisjoint(_passed_on((x.inputs[0] for x in casts), sources)):
            raise Unsupported("it bitcasts to a half type and back", "keep the bits as integers")


def _passed_on(variables: Iterable[Var], sources: Mapping[Var, Sequence[Var]]) -> Iterator[Var]:
    """Each variable whose value they may hold."""
    seen, stack = set(), list(variables)
    while stack:
        if (var := stack.pop()) not in seen:
            seen.add(var)
            stack.extend(sources.get(var, ()))
            yield var


def _narrows(step: Step) -> bool:
    """Whether it makes a half type out of others, as a cast does."""
    made = {x.dtype for x in step.outputs if is_half(x.dtype)}
    return not step.bodies and bool(made - {x.dtype for x in step.inputs})


def _carries(step: Step) -> Sequence[Var]:
    if step.name == "scan" and step.bodies:
        return step.outputs[: compat.scan_counts(step.params)[1]]
    return step.outputs if step.name == "while" else ()
