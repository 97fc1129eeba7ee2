"""The loop IR as text, for `explain` and for the verifier's errors.

kernel(b0: global float32[8] read, b1: global float32[8] write):
  for blocks u0 in 1:
    for threads v1 in 128:
      v2: bool = lt v1 8
      if v2:
        v3 = b0[v1]

A value is named `u` if it is uniform and `v` if it is varying.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence

from jaxkern.ir import loops
from jaxkern.ir.loops import Buffer, Function, Kernel, Statement, Value
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import Op


def text_of(kernel: Kernel) -> str:
    text, lines = Text(), []
    for function in kernel.functions:
        lines.append(f"def {text.name(function)}({text.names(function.params)}):")
        lines += text.lines(function.body, f"return {text.name(function.result)}")
    for piece in kernel.shared_pieces():
        lines += [f"{text.name(piece)} = {text.heading(piece)}", *text.lines(piece.body)]
    lines.append(f"kernel({', '.join(map(text.declared, kernel.arguments))}):")
    return "\n".join([*lines, *text.lines(kernel.body), ""])


class Text:
    def __init__(self) -> None:
        self._numbers: dict[type, dict[object, int]] = collections.defaultdict(dict)

    def name(self, x: Value | Buffer | Function | loops.Piece) -> str:
        if isinstance(x, Value) and x.op is Op.CONST:
            return str(x.attr)
        letter = "uv"[x.varying] if isinstance(x, Value) else type(x).__name__[0].lower()
        numbers = self._numbers[type(x)]
        return f"{letter}{numbers.setdefault(x, len(numbers))}"

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def declared(self, x: Buffer) -> str:
        size = "" if x.size is None else x.size
        use = f" {x.use.name.lower()}" * (x.place is loops.Place.GLOBAL)
        step = f" step {x.step}" * bool(x.step)
        return f"{self.name(x)}: {x.place.name.lower()} {x.dtype}[{size}]{use}{step}"

    def lines(self, body: Sequence[Statement], *last: str) -> Iterator[str]:
        for statement in body:
            yield f"  {self.heading(statement)}"
            if isinstance(statement, loops.Compound):
                yield from (f"  {x}" for x in self.lines(statement.body))
                yield from (f"    {x}" for x in self._ending(statement))
        yield from (f"  {x}" for x in last)

    def heading(self, x: Statement) -> str:
        """A statement without its body."""
        match x:
            case Value():
                words = [repr(x.op), *map(self.name, x.args), *map(str, filter(None, [x.attr]))]
                return f"{self.name(x)}: {x.dtype} = {' '.join(words)}"
            case loops.Allocate():
                return self.declared(x.buffer)
            case loops.Load():
                return f"{self.names(x.results)} = {self._entry(x.buffer, x.offset)}"
            case loops.Store():
                entry, values = self._entry(x.buffer, x.offset), self.names(x.values)
                return f"{entry} {'+' * x.adds}= {values}{self._masked(x.mask)}"
            case loops.Sum():
                entry = self._entry(x.buffer, x.offset)
                return f"sum {self.name(x.value)} into {entry}{self._masked(x.mask)}"
            case loops.Copy():
                return f"{self.name(x.to)}[:] = {self.name(x.source) if x.source else 0}"
            case loops.Prefetch():
                return f"prefetch {', '.join(self.name(buffer) for buffer, _ in x.wanted)}"
            case loops.Loop():
                steps = x.index and x.count and f" {self.name(x.index)} in {self.name(x.count)}"
                counts = {"unroll": x.unroll, "interleave": x.interleave}
                notes = [f", {k} {n}" for k, n in counts.items() if n > 1] + [", peeled"] * x.peeled
                return f"for {x.kind.name.lower()}{steps or ''}{''.join(notes)}{self._starts(x)}:"
            case loops.While():
                return f"while {self.name(x.carries[0].variable)}{self._starts(x)}:"
            case loops.If():
                return f"if {self.name(x.condition)}:"
            case loops.Reduce():
                return f"{self.name(x.result)} = {x.op!r} {self.name(x.value)} across {x.bits:#07b}"
            case loops.Barrier():
                return "barrier"
            case loops.Call():
                return f"{self.name(x.result)} = {self.name(x.function)}({self.names(x.args)})"
            case loops.Run():
                return f"run {self.name(x.piece)}"
            case loops.Piece():
                return f"piece({', '.join(map(self.name, x.buffers))}):"

    def _ending(self, x: loops.Compound) -> Iterator[str]:
        name = self.name
        if isinstance(x, loops.Piece):
            return
        if isinstance(x, loops.If):
            yield from (f"give {name(result)} = {name(inner)}" for result, inner in x.results)
            return
        for c in x.carries:
            yield f"next {name(c.variable)} = {name(c.following)}, ending as {name(c.final)}"
        for total in x.totals if isinstance(x, loops.Loop) else ():
            yield f"give {name(total.result)} = {total.op!r} of every {name(total.term)}"

    def _starts(self, loop: loops.Loop | loops.While) -> str:
        return "".join(f", {self.name(x.variable)} = {self.name(x.start)}" for x in loop.carries)

    def _entry(self, buffer: Buffer, offset: Offset) -> str:
        terms = [self.name(x) + f" * {n}" * (n != 1) for x, n in offset.terms]
        terms += [str(offset.constant)] * bool(offset.constant or not terms)
        return f"{self.name(buffer)}[{' + '.join(terms)}]"

    def _masked(self, mask: Value | None) -> str:
        return f" if {self.name(mask)}" if mask else ""
