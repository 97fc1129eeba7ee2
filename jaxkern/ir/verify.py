"""Holds a graph to the table of operations, so that our faults never become wrong numbers."""

import collections
from collections.abc import Collection, Sequence

import numpy as np

from jaxkern.ir.graph import Graph, Node
from jaxkern.ir.graph_text import GraphText
from jaxkern.ir.loops import Value
from jaxkern.ir.memory import memory_of
from jaxkern.ir.ops import ARITHMETIC, BOOL, F32, I32, REDUCERS, U16, Form, Op

_LANE_TYPES = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
)


class InvalidGraph(Exception):
    """The front end made a graph that breaks a rule."""


def verify(graph: Graph) -> None:
    for port, parts in zip(graph.outputs, graph.results, strict=True):
        for node in parts:
            _require(len(parts) == 1 + (port.dtype.kind == "c"), node, "is the wrong part")
            _require(node.shape == port.shape, node, f"is not a result of shape {port.shape}")
    _check_body(graph, graph.nodes(), (), graph.roots, inside=False)


def verify_results(graph: Graph) -> None:
    """A result lies in its output from the start, so it must never be copied or shared."""
    memory = memory_of(graph)
    copies = (x for each in (*memory.opening.values(), *memory.closing.values()) for x in each)
    copied = {y for x in copies if not isinstance(x.source, Op) for y in (x.to, x.source)}
    # One that has no entries, or a sum that has no terms, is never written.
    buffers = [x for x in graph.roots if x.shape and all(x.shape) and x.op is not Op.ZEROS]
    homes = collections.Counter(memory.home.get(x) for x in buffers)
    for x in buffers:
        home = memory.home.get(x)
        _require(
            bool(home) and home not in copied and homes[home] == 1, x, "is no array of its own"
        )


def _require(condition: bool, node: Node, problem: str) -> None:
    if not condition:
        is_printable = all(isinstance(x.attr, x.op.spec.attribute) for x in (node, *node.args))
        raise InvalidGraph(f"`{GraphText().heading(node) if is_printable else node}` {problem}")


def _check_body(
    graph: Graph,
    nodes: Sequence[Node],
    given: Collection[Node],
    roots: Sequence[Node],
    inside: bool,
) -> None:
    known = set(given)
    for node in nodes:
        _require(node.op not in (Op.PARAM, Op.ENTRY), node, "is used outside its loop or formula")
        _require(node.op is not Op.REDUCE or not inside, node, "is inside a region")
        for arg in node.args:
            _require(arg in known or arg.is_ambient, node, "reads what is out of scope")
        _check_node(graph, node)
        known.add(node)
    for root in roots:
        _require(root in known or root.is_ambient, root, "is a result, but out of scope")


def fault_in(x: Node | Value) -> str | None:
    """What the table of operations has against a node's or a value's own arguments and types."""
    spec, types = x.op.spec, [arg.dtype for arg in x.args]
    if spec.arity not in (None, len(types)):
        return f"takes {spec.arity} arguments"
    if not isinstance(x.attr, spec.attribute):
        return f"has the attribute {x.attr!r}"
    typed = types[0] if spec.form is Form.COMPARE else x.dtype
    if typed not in _LANE_TYPES or typed.kind not in spec.kinds:
        return "has a bad type"
    match spec.form:
        case Form.SAME:
            fits = all(dtype == x.dtype for dtype in types)
        case Form.COMPARE:
            fits = (x.dtype, types[0]) == (BOOL, types[1])
        case Form.SELECT:
            fits = types == [BOOL, x.dtype, x.dtype]
        case Form.CONVERT:
            return None if _converts(x.op, types[0], x.dtype) else "cannot convert that type"
        case _:
            fits = True
    return None if fits else "mixes types"


def _converts(op: Op, old: np.dtype, new: np.dtype) -> bool:
    return {
        Op.CAST: old != new,
        Op.BITCAST: old != BOOL and old.itemsize == new.itemsize,
        Op.TO_HALF: (old, new) == (F32, U16),
        Op.FROM_HALF: (old, new) == (U16, F32),
    }[op]


def _check_node(graph: Graph, node: Node) -> None:
    spec, args, fault = node.op.spec, node.args, fault_in(node)
    _require(not fault, node, fault or "")
    if spec.form in ARITHMETIC:
        _require(not any(x.shape or x.region for x in (node, *args)), node, "takes only scalars")
    match spec.form:
        case Form.SOURCE:
            _check_source(graph, node)
        case Form.SAME:
            _require(node.op is not Op.REDUCE or node.attr in REDUCERS, node, "cannot reduce so")
        case Form.READ:
            _require(_type(node) == (args[0].dtype, ()), node, "is not an entry of its buffer")
            _check_index(node, args[1:])
        case Form.WRITE:
            types = [_type(node), (BOOL, ()), (node.dtype, ())]
            _require(list(map(_type, args[:3])) == types, node, "mixes types")
            _require(args[0].is_scratch, node, "writes to a buffer that is only read")
            _check_index(node, args[3:])
        case Form.REGION:
            _check_region(graph, node)
        case Form.CALL if node.op is Op.CALL:
            wanted = [(x.dtype, ()) for x in node.attr.inputs]
            _require(list(map(_type, args)) == wanted, node, "mixes types")
        case Form.GET:
            results = args[0].region.results if args[0].region else ()
            fits = node.attr < len(results) and _type(results[node.attr]) == _type(node)
            _require(fits, node, "is no result of its region")


def _type(node: Node) -> tuple[np.dtype, tuple[int, ...]]:
    return node.dtype, node.shape


def _check_source(graph: Graph, node: Node) -> None:
    if node.op is Op.INPUT:
        ports = graph.inputs[node.attr.port :]
        _require(bool(ports) and ports[0].shape == node.shape, node, "is no operand")
    elif node.op is Op.TABLE:
        _require(_type(node.attr.values) == _type(node), node, "has other values")
    elif node.op is Op.CONST:
        _require(_type(node.attr) == _type(node), node, "has another value")
    else:
        _require(bool(node.shape) == node.is_ambient, node, "has a bad shape")


def _check_index(node: Node, index: Sequence[Node]) -> None:
    shape = node.args[0].shape
    _require(len(index) == len(shape) > 0, node, "has an index of the wrong rank")
    for i, size in zip(index, shape, strict=True):
        _require(_type(i) == (I32, ()), node, "has an index that is not int32")
        _require(
            size > 0 and (i.op is not Op.CONST or 0 <= i.attr < size), node, "is out of bounds"
        )


def _check_region(graph: Graph, node: Node) -> None:
    region, first = node.attr, node.args[0]
    _require(bool(region.head) == (node.op in (Op.FOR, Op.WHILE)), node, "has the wrong variables")
    _require(bool(region.test) == (node.op is Op.WHILE), node, "has the wrong test")
    may_count = node.op is Op.NEST and region.traits.in_order and len(region.shape) == 1
    kinds = "i" if node.op is Op.FOR else "bi" if may_count else "b"
    _require(first.dtype.kind in kinds, node, "has the wrong head")
    heads = [(region.head, first, region.test or first)] * bool(region.head)
    for flow in (*heads, *zip(region.carries, node.args[1:], region.results, strict=False)):
        _require(len(set(map(_type, flow))) == 1, node, "changes the type of a carry")
        is_writable = all(x.is_scratch for x in flow)
        _require(not flow[0].shape or is_writable, node, "carries a buffer that is only read")
    if node.op is Op.WHEN:
        _require(not any(x.is_scratch for x in (*node.args, *region.nodes)), node, "uses scratch")
    if node.op is Op.NEST:
        is_total = [bool(op) for op in region.traits.folds]
        _require(is_total == [not x.shape for x in region.carries], node, "carries no total")
    given = (*region.variables, *node.args[bool(region.variables) + len(region.carries) :])
    _check_body(graph, region.nodes, given, region.roots, inside=True)
