"""What a graph means, in NumPy. It shares nothing with the loop IR or a back end."""

import functools

import numpy as np

from jaxkern.ir.ops import Form, Op

_FUNCTIONS = {
    Op.FMA: lambda x, y, z: x * y + z,
    Op.RSQRT: lambda x: 1 / np.sqrt(x),
    Op.LOGISTIC: lambda x: 1 / (1 + np.exp(-x)),
    Op.SELECT: lambda mask, yes, no: yes if mask else no,
    Op.FIT: lambda x, last: np.clip(x, 0, last),
    Op.UNIFORM: lambda x: x,
}


def evaluate(graph, operands, row=1):
    """The results for one item. An operand that is the `row` has it as its one axis."""
    places = [_Place(graph, operands, k, row) for k in range(row)]
    with np.errstate(all="ignore"):
        for node in graph.nodes():
            if node.op is Op.REDUCE:
                total = functools.reduce(node.attr.spec.fold, [x[node.args[0]] for x in places])
            for place in places:
                place[node] = total if node.op is Op.REDUCE else place.value(node)
    results = []
    for port, parts in zip(graph.outputs, graph.results, strict=True):
        real, *imag = (np.array([x[part] for x in places]) for part in parts)
        whole = (real + 1j * imag[0] if imag else real).astype(port.dtype)
        results.append(whole[0] if port.per_row or row == 1 else whole)
    return results


class _Place(dict):
    """The values at one position of the row."""

    def __init__(self, graph, operands, position, row):
        self.position, self.row = position, row
        self.operands = [
            x if port.per_row or row == 1 else x[position]
            for port, x in zip(graph.inputs, map(np.asarray, operands), strict=True)
        ]

    def __missing__(self, node):
        assert node.is_ambient, f"{node} is read before it is made"
        return self.value(node)

    def value(self, x):
        if x.region:
            return self.region(x)
        args = [self[y] for y in x.args]
        match x.op:
            case Op.CONST:
                return x.attr
            case Op.TABLE:
                return x.attr.values
            case Op.INPUT:
                whole = self.operands[x.attr.port]
                return (whole.imag if x.attr.part else whole.real).astype(x.dtype)[()]
            case Op.INDEX | Op.LENGTH:
                return x.dtype.type(self.position if x.op is Op.INDEX else self.row)
            case Op.EMPTY | Op.ZEROS:
                is_unset = x.op is Op.EMPTY and x.dtype.kind == "f"
                return np.full(x.shape, np.nan if is_unset else 0, x.dtype)
            case Op.GET | Op.RESULT:
                return args[0][x.attr]
            case Op.CALL:
                return [y[()] for y in evaluate(x.attr, args)]
            case Op.CAST:
                return args[0].astype(x.dtype)
            case Op.BITCAST:
                return args[0].view(x.dtype)
            case Op.TO_HALF:
                return np.array(args[0]).astype(x.attr).view(x.dtype)[()]
            case Op.FROM_HALF:
                return np.array(args[0]).view(x.attr).astype(x.dtype)[()]
            case Op.LOAD:
                return args[0][_in_range(args[1:], args[0].shape)]
        if x.op.spec.form is Form.WRITE:
            return _written(x.op, *args)
        function = _FUNCTIONS.get(x.op) or x.op.spec.fold or getattr(np, x.op.name.lower())
        return x.dtype.type(function(*args))

    def step(self, region, variables):
        self.update(zip(region.variables, variables, strict=True))
        for node in region.nodes:
            self[node] = self.value(node)
        return [self[x] for x in region.roots]

    def region(self, x):
        region, first, carries = x.attr, self[x.args[0]], [self[y] for y in x.starts]
        if x.op is Op.WHEN:
            return self.step(region, ()) if first else [y.dtype.type(0) for y in region.results]
        if x.op is Op.WHILE:
            while first:
                first, *carries = self.step(region, [first, *carries])
            return carries
        if x.op is Op.FOR:
            places = np.arange(first, dtype=first.dtype)[:, None]
        else:
            places = np.array(list(np.ndindex(region.shape)), np.int32)
            places = places[: len(places) * first if first.dtype == bool else max(first, 0)]
        for place in places:
            carries = self.step(region, [*place, *carries])
        return carries


def _in_range(index, shape):
    assert all(0 <= i < n for i, n in zip(index, shape, strict=True)), f"{index} in {shape}"
    return tuple(index)


def _written(op, buffer, mask, value, *index):
    index, new = _in_range(index, buffer.shape), buffer.copy()
    if mask:
        new[index] = value + new[index] if op is Op.ACCUMULATE else value
    return new
