"""The one table from a primitive to its native form."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, primitives

if TYPE_CHECKING:
    from jaxkern.frontend.steps import Step, Var

    # Axes that are one axis.
    Link = Sequence[tuple[Var, int]]

# Nothing inside an item is sharded, whatever these say.
PLACEMENT = frozenset({"sharding", "out_sharding"})
# Another library may give a primitive of its own one of these names.
_JAXS_OWN = {
    value.name: value
    for module in (primitives, jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
}


class Numbers(enum.Flag):
    """The operands that a rule is for. They count as complex if any of them is."""

    REAL = enum.auto()
    COMPLEX = enum.auto()
    ANY = REAL | COMPLEX


class AlongRow(enum.Enum):
    """What a rule does with the row's axis, where its links do not carry that to a result."""

    NOTHING = enum.auto()
    PULLS = enum.auto()  # It can give each entry of its result from entries of its operands.
    REDUCES = enum.auto()  # It reads `Var.row` itself.


@dataclasses.dataclass(frozen=True)
class Rule:
    """A primitive's native form.

    Attributes:
      expand: from (scope, step, *arrays) to the result, or the list of them.
      params: the parameters that it understands. Any other must be unset.
      refuse: why it cannot take a step, in words, if it cannot.
      inline: the jaxpr that stands for an equation, if there is one. `expand` is then not asked.
      bodies: the jaxprs that `expand` runs.
      links: which axes of a step are the same axis.
      indexes: the axes that it works along, though they are linked.
      sources: for each result that only passes values on, the variables that they come from.
      is_bit_exact: it depends on the bits of a half type, so its operands must be rounded.
      is_elementwise: on scalars, the same equation gives one element of its result.
    """

    expand: Callable[..., Any] | None = None
    params: Collection[str] = ()
    refuse: Callable[[Step], str | None] = lambda step: None
    inline: Callable[[JaxprEqn], ClosedJaxpr | None] = lambda eqn: None
    bodies: Callable[[JaxprEqn], Sequence[ClosedJaxpr]] = lambda eqn: ()
    links: Callable[[Step], Iterable[Link]] = lambda step: ()
    indexes: Callable[[Step], Link] = lambda step: ()
    along_row: AlongRow = AlongRow.NOTHING
    sources: Callable[[Step], Iterable[tuple[Var, Sequence[Var]]]] = lambda step: ()
    is_bit_exact: bool = False
    is_elementwise: bool = False

    def strange_parameter(self, params: Mapping[str, Any]) -> str | None:
        """A parameter that is set, and that the rule does not understand."""
        for name, value in params.items():
            is_unset = value is None or (type(value) is tuple and not value)
            if not (is_unset or name in self.params or name in PLACEMENT):
                return name
        return None


_RULES: dict[tuple[str, Numbers], Rule] = {}


def register(name: str, rule: Rule, numbers: Numbers = Numbers.ANY) -> None:
    for each in numbers:
        if (name, each) in _RULES:
            raise ValueError(f"{name} already has a rule for {str(each.name).lower()} operands.")
    _RULES.update({(name, each): rule for each in numbers})


def named(name: str, is_complex: bool) -> Rule | None:
    return _RULES.get((name, Numbers.COMPLEX if is_complex else Numbers.REAL))


def find(eqn: JaxprEqn) -> Rule | None:
    primitive = eqn.primitive
    if _JAXS_OWN.get(primitive.name, primitive) is not primitive:
        return None
    return named(primitive.name, is_complex(x.aval for x in eqn.invars))


def is_jaxs_own(primitive: Primitive) -> bool:
    return _JAXS_OWN.get(primitive.name) is primitive


def is_complex(values: Iterable[Any]) -> bool:
    return any(getattr(getattr(x, "dtype", None), "kind", None) == "c" for x in values)
