"""Primitives that stand for a jaxpr, once differentiation is over."""

from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend.arrays import Array
from jaxkern.frontend.carries import packed, unpacked
from jaxkern.frontend.registry import Rule, register
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Block, Step
from jaxkern.ir.attributes import Part
from jaxkern.ir.graph import Graph, Port
from jaxkern.ir.ops import BOOL, Op
from jaxkern.ir.verify import verify
from jaxkern.jaxprs import compat


def _whole_function(eqn: JaxprEqn) -> ClosedJaxpr:
    return jaxprs.trace(compat.definition(eqn), [x.aval for x in eqn.invars])


def _linear_solve(eqn: JaxprEqn) -> ClosedJaxpr:
    """Its operands are the constants of four functions, and then the right-hand side."""
    counts, solve = eqn.params["const_lengths"], eqn.params["jaxprs"].solve
    first = counts.matvec + counts.vecmat
    return jaxprs.trace(
        lambda *args: jaxprs.run(solve, args[first : first + counts.solve] + args[sum(counts) :]),
        [x.aval for x in eqn.invars],
    )


def _call(scope: Scope, step: Step, *args: Array) -> list[Array]:
    """Of a body that is kept as a function. One that needs memory is opened after all."""
    b, block = scope.b, step.callee
    assert block
    if scope.alone:
        return scope.run(block, args)
    like = [scope.filled(x, 0) for x in args], [scope.filled(y, 0) for y in step.outputs]
    if block not in b.functions:
        b.functions[block] = _function(scope, block, *like)
    if not (graph := b.functions[block]):
        return scope.run(block, args)
    # A lane that has stopped must not keep the body's loops going.
    active = b(Op.AND, scope.active, b(Op.NOT, b.stopped))
    return unpacked(scope, b.call(graph, [active, *packed(scope, args, like[0])]), like[1])


def _function(
    scope: Scope, block: Block, inputs: Sequence[Array], outputs: Sequence[Array]
) -> Graph | None:
    b, dtypes = scope.b.apart(), [BOOL, *(x.dtype for x in packed(scope, inputs, inputs))]
    active, *nodes = (b.node(Op.INPUT, dtype, attr=Part(i)) for i, dtype in enumerate(dtypes))
    scope = scope.replace(b=b, active=active)
    results = packed(scope, scope.run(block, unpacked(scope, nodes, inputs)), outputs)
    ports = tuple(Port(x.dtype) for x in results)
    graph = Graph(tuple(map(Port, dtypes)), ports, tuple((x,) for x in results))
    verify(graph)
    return None if any(x.shape for node in graph.every for x in (node, *node.args)) else graph


for _name, _params in compat.CALLS.items():
    register(_name, Rule(_call, inline=jaxprs.callee, params=_params))
register(compat.WHOLE_FUNCTION, Rule(inline=_whole_function, params=("_prim",)))
register(
    "custom_vmap_call",
    Rule(
        params=("call", "rule", "in_tree", "out_tree"),
        refuse=lambda step: "it has a custom_vmap rule, which works on the whole batch",
    ),
)
register("custom_linear_solve", Rule(inline=_linear_solve, params=("const_lengths", "jaxprs")))
