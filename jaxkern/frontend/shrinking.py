"""The steps of one item of a span: the same ones, in which each batch axis has size 1."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp

from jaxkern import jaxprs
from jaxkern.frontend import registry
from jaxkern.frontend.passages import Axis, Passage, Places
from jaxkern.frontend.program import Call
from jaxkern.frontend.spans import Cone
from jaxkern.frontend.steps import Block, Step, Var

# A constant of up to this many entries, which all items share, is no operand.
_WRITTEN_CONSTANT = 64
# For each primitive that is told its result's shape, that parameter.
_SHAPES = {"reshape": "new_sizes", "dynamic_slice": "slice_sizes"} | dict.fromkeys(
    ["broadcast_in_dim", "iota", "empty"], "shape"
)


class OneItem:
    """Takes a span's cones one by one.

    Attributes:
      values: the item's share of each array, by where that has the batch axes.
      whole: the steps that it has taken, as they were.
      operands: the keys of `values` that come from outside.
    """

    def __init__(self) -> None:
        self.values: dict[tuple[Var, Places], Var] = {}
        self.steps: list[Step] = []
        self.whole: dict[Step, None] = {}
        self.operands: list[tuple[Var, Places]] = []

    def add(self, cone: Cone, passages: Sequence[Passage | None]) -> None:
        """`passages` has the cone's own along each batch axis that it has."""
        step = cone.step
        inputs = [self._read(cone, k, passages) for k in range(len(step.inputs))]
        outputs = []
        for i, var in enumerate(step.outputs):
            places = tuple(x.outputs[i] if x else None for x in passages)
            outputs.append(self.values.setdefault((var, places), _shrunk(var, places)))
        inner = frozenset[Axis]().union(*(x.inner for x in passages if x))
        bodies = [_shrunk_body(x, inner) for x in step.bodies]
        self.steps.append(dataclasses.replace(step, inputs=inputs, outputs=outputs, bodies=bodies))
        self.whole[step] = None

    def _read(self, cone: Cone, k: int, passages: Sequence[Passage | None]) -> Var:
        var, places = cone.step.inputs[k], tuple(x.inputs[k] if x else None for x in passages)
        if (var, places) in self.values:
            return self.values[var, places]
        if part := cone.parts[k]:
            self.add(part, [x and x.before(k, part.passages) for x in passages])
        elif var.value is not None and var.size <= _WRITTEN_CONSTANT and set(places) <= {None}:
            return var
        else:
            self.values[var, places] = dataclasses.replace(_shrunk(var, places), value=None)
            self.operands.append((var, places))
        return self.values[var, places]


def _shrunk(var: Var, axes: Collection[int | None]) -> Var:
    return dataclasses.replace(
        var, shape=tuple(1 if d in axes else n for d, n in enumerate(var.shape))
    )


def _shrunk_body(block: Block, axes: Collection[Axis]) -> Block:
    copies: dict[Var, Var] = {}

    def shrunk(variables: Sequence[Var]) -> list[Var]:
        for var in (x for x in variables if x not in copies):
            copies[var] = _shrunk(var, [d for d in range(var.ndim) if (var, d) in axes])
        return [copies[x] for x in variables]

    steps = [
        dataclasses.replace(
            x,
            inputs=shrunk(x.inputs),
            outputs=shrunk(x.outputs),
            bodies=[_shrunk_body(body, axes) for body in x.bodies],
        )
        for x in block.steps
    ]
    return Block(shrunk(block.inputs), steps, shrunk(block.outputs))


def run_steps(block: Block, args: Sequence[Any]) -> list[Any]:
    values = dict(zip(block.inputs, args, strict=True))
    for step in block.steps:
        results = jaxprs.bind(
            step.eqn, [values.get(x, x.value) for x in step.inputs], _params(step)
        )
        values.update(zip(step.outputs, results, strict=True))
    return [jnp.asarray(values.get(x, x.value)) for x in block.outputs]


def _params(step: Step) -> dict[str, Any]:
    """Those that fit the step's new shapes."""
    params: dict[str, Any] = {
        key: None if key in registry.PLACEMENT else x for key, x in step.params.items()
    }
    if step.name in _SHAPES:
        params[_SHAPES[step.name]] = step.output.shape
    elif key := {"slice": "limit_indices", "gather": "slice_sizes"}.get(step.name):
        params[key] = tuple(map(min, params[key], step.inputs[0].shape))
    elif isinstance(params.get("call"), Call):
        params["call"] = params["call"].replace(shape=step.output.shape, donated=())
    elif step.is_control:
        bodies = [
            jaxprs.trace(
                lambda *args, body=body: run_steps(body, args),
                [jaxprs.bare(x.aval, x.shape) for x in body.inputs],
            )
            for body in step.bodies
        ]
        return jaxprs.with_bodies(step.name, params, bodies)
    return params
