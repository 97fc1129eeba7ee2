"""Merges nests of one shape, so that what one makes reaches the next in registers.

An array that nothing else reads is then never stored. An update that reads only its own entries of
the old array is made in place.

Each nest has a time, later than all that it reads and all that read what it overwrites. It may
share the time of those only by joining their nest. So no path leaves a merged nest and comes back.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

from jaxkern.ir.attributes import Nest
from jaxkern.ir.graph import Graph, Node, flattened
from jaxkern.ir.memory import overwritten, readers_first
from jaxkern.ir.ops import Op
from jaxkern.ir.rewriting import Rewriter
from jaxkern.schedule.groups.dependence import Access, accesses, is_parallel, meeting
from jaxkern.schedule.groups.tiles import is_product
from jaxkern.schedule.target import GroupTarget

Users = dict[Node, list[Node]]


def merge_nests(graph: Graph, target: GroupTarget, only_totals: bool = False) -> Graph:
    """Once lanes share buffers, a step's own index says too little: then give `only_totals`."""
    return _Merging(graph, target, only_totals).graph()


def _is_same_entry(load: Access, store: Access) -> bool:
    is_sure = store.node.op is Op.STORE and store.node.args[1].op is Op.CONST
    return is_sure and load.index == store.index and None not in load.index


@dataclasses.dataclass(eq=False)
class _Party:
    """Nests that become one.

    Attributes:
      arrays: for each version of a buffer that they write, the first of its versions.
      is_open: their steps are independent, also where they read what they overwrite.
    """

    time: int
    members: list[Node] = dataclasses.field(default_factory=list)
    touched: list[Access] = dataclasses.field(default_factory=list)
    arrays: dict[Node, Node] = dataclasses.field(default_factory=dict)
    size: int = 0
    is_open: bool = True

    def seen_by(self, node: Node) -> tuple[dict[Node, Node], list[Access]]:
        """The arrays of a nest's carries and its accesses, were it a member."""
        pairs = zip(node.attr.carries, node.starts, strict=True)
        own = {x: x if y.is_ambient else self.arrays.get(y, y) for x, y in pairs if x.shape}
        arrays = self.arrays | own
        return own, [
            dataclasses.replace(x, buffer=arrays.get(x.buffer, x.buffer))
            for x in accesses(node.attr)
        ]

    def admits(self, node: Node) -> bool:
        nest, (own, touched) = node.attr, self.seen_by(node)
        taken = [x for y in (*self.members, node) for x in y.starts if x.shape and not x.is_ambient]
        if len(set(taken)) < len(taken) or any(x.writes and not x.is_direct for x in touched):
            return False
        written = {*self.arrays.values(), *own.values()}
        new = [x for x in touched if x.buffer in written]
        earlier = ((a, b, True) for a in new for b in self.touched)
        for a, b, is_earlier in (*earlier, *((*x, False) for x in itertools.combinations(new, 2))):
            if a.buffer is b.buffer and (a.writes or b.writes):
                level = meeting(a, b, nest.shape)
                must_pass = is_earlier and b.writes and not a.writes and not _is_same_entry(a, b)
                if level is not None and (len(level) < len(nest.shape) or must_pass):
                    return False
        return is_parallel(nest)

    def add(self, node: Node, results: Sequence[Node]) -> None:
        own, touched = self.seen_by(node)
        self.arrays |= own | {x: own[node.attr.carries[x.attr]] for x in results if x.shape}
        self.members.append(node)
        self.touched += touched
        self.size += len(list(flattened(node.attr.nodes)))


class _Planner:
    """The parties of one body, and an order for them and its other nodes."""

    def __init__(
        self, nodes: Sequence[Node], roots: Sequence[Node], target: GroupTarget, only_totals: bool
    ) -> None:
        self._target, self._only_totals, self._roots = target, only_totals, set(roots)
        self.users: Users = collections.defaultdict(list)
        for node in nodes:
            for arg in (x for x in node.args if not x.is_ambient):
                self.users[arg].append(node)
        self._times: dict[Node, int] = {}
        self._parties: dict[Hashable, list[_Party]] = collections.defaultdict(list)
        self._party_of: dict[Node, _Party] = {}
        self._units: list[tuple[int, Node | _Party]] = []
        for node in readers_first(nodes, self.users):
            self._place(node)

    def units(self) -> Iterator[Node | _Party]:
        return (unit for _, unit in sorted(self._units, key=lambda pair: pair[0]))

    def is_needed(self, result: Node, party: _Party) -> bool:
        return result in self._roots or any(x not in party.members for x in self.users[result])

    def _place(self, node: Node) -> None:
        """Nests and their results have odd times, and other nodes even ones."""
        if node.op is Op.GET and node.args[0].op is Op.NEST and node.args[0] in self._times:
            self._times[node] = self._times[node.args[0]]
            return
        readers = (x for old in overwritten(node) for x in self.users.get(old, ()))
        before = [x for x in (*node.args, *readers) if x in self._times]
        time = max((self._times[x] for x in before), default=0)
        if node.op is not Op.NEST:
            self._times[node] = time + time % 2
            self._units.append((self._times[node], node))
            return
        alike = self._parties[self._kind(node)]
        wanted = [] if self._is_product(node) else [*self._products_read(node), *alike]
        party = next(
            (x for x in wanted if x.time >= time and self._may_join(node, x, before)), None
        )
        if not party:
            party = _Party(time + 1 + time % 2)
            alike += [party] * (not self._is_product(node))
            party.is_open = party.admits(node) and (
                all(node.attr.traits.folds) or not self._only_totals
            )
            self._units.append((party.time, party))
        party.add(node, self.users[node])
        self._party_of[node] = party
        self._times[node] = party.time

    def _is_product(self, node: Node) -> bool:
        """Its tile needs all the registers, so no other sum may join it."""
        return not self._only_totals and is_product(node.attr, self._target)

    def _products_read(self, node: Node) -> list[_Party]:
        """Those whose entries a short nest could take while they are still in registers."""
        nest = node.attr
        if any(x.region for x in nest.nodes) or any(nest.traits.folds) or self._only_totals:
            return []
        makers = (self._party_of.get(x.args[0]) for x in node.args if x.op is Op.GET)
        return [
            x
            for x in makers
            if x
            and self._is_product(first := x.members[0])
            and (first.attr.shape, first.args[0]) == (nest.shape, node.args[0])
            and x.size + len(nest.nodes) <= self._target.epilogue_nodes
        ]

    def _kind(self, node: Node) -> Hashable:
        """A nest with nests inside may want its lanes there, where one without has none."""
        nest, traits = node.attr, node.attr.traits
        inner = any(x.op is Op.NEST for x in flattened(nest.nodes))
        return nest.shape, node.args[0], traits.in_order, traits.along, traits.in_warp, inner

    def _may_join(self, node: Node, party: _Party, before: Sequence[Node]) -> bool:
        target, nest, members = self._target, node.attr, party.members
        if not party.is_open or (self._only_totals and not all(nest.traits.folds)):
            return False
        for x in (x for x in before if self._times[x] == party.time):
            is_reader = x in members
            if not (is_reader or (x.shape and x.args[0] in members)):
                return False
        # A version that the nest goes on to write over exists nowhere after the merge.
        for x in (x for x in node.starts if x in party.arrays):
            if x in self._roots or any(y not in (*members, node) for y in self.users[x]):
                return False
        size = party.size + len(list(flattened(nest.nodes)))
        totals = sum(bool(op) for x in (*members, node) for op in x.attr.traits.folds)
        shares = not {x.buffer for x in party.seen_by(node)[1]}.isdisjoint(
            x.buffer for x in party.touched
        )
        fits = size <= (target.merged_nodes if shares else target.small_nodes)
        return fits and totals <= target.merged_totals and party.admits(node)


class _Merging(Rewriter):
    def __init__(self, graph: Graph, target: GroupTarget, only_totals: bool) -> None:
        super().__init__(graph)
        self._target, self._only_totals = target, only_totals
        # While a party is made: its shape, the accesses of its nodes, and those of the new writes.
        self._nest: Nest | None = None
        self._accesses: dict[Node, Access] = {}

    def body(self, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        if not any(x.op is Op.NEST for x in nodes):
            return super().body(nodes, roots)
        plan = _Planner(nodes, roots, self._target, self._only_totals)
        for unit in plan.units():
            if isinstance(unit, _Party) and unit.is_open:
                self._merge(unit, plan)
            else:
                members = unit.members if isinstance(unit, _Party) else [unit]
                results = plan.users[members[0]] if members[0].op is Op.NEST else []
                super().body([*members, *results], ())
        return None

    def _merge(self, party: _Party, plan: _Planner) -> None:
        first = party.members[0]
        # For each total and each array: what it starts as, its operation, and its last result.
        starts: dict[Node, tuple[Node, Op | None]] = {}
        finals: dict[Node, Node] = {}
        for node in party.members:
            keys = [party.arrays.get(x, x) for x in node.attr.carries]
            for key, *start in zip(keys, node.starts, node.attr.traits.folds, strict=True):
                starts.setdefault(key, tuple(start))  # type: ignore[arg-type]
            finals |= {keys[x.attr]: x for x in plan.users[node]}
        kept = [key for key, x in finals.items() if plan.is_needed(x, party)]
        outside = {key: self.value(start) for key, (start, _) in starts.items()}

        def step(axes: Sequence[Node], carries: list[Node]) -> list[Node]:
            state = outside | dict(zip(kept, carries, strict=True))
            self.known |= {x: y for x, y in state.items() if starts[x][0] is x}
            for node in party.members:
                keys = [party.arrays.get(x, x) for x in node.attr.carries]
                results = self.step(node, axes, [state[x] for x in keys])
                state.update(zip(keys, results, strict=True))
                self.known |= {x: results[x.attr] for x in plan.users[node]}
            return [state[x] for x in kept]

        outer = self._nest, self._accesses
        if party.arrays:
            self._nest, self._accesses = first.attr, {x.node: x for x in party.touched}
        traits = dataclasses.replace(first.attr.traits, folds=tuple(starts[x][1] for x in kept))
        runs, given = self.value(first.args[0]), [outside[x] for x in kept]
        results = self.b.nest(first.attr.shape, runs, given, step, traits)
        self._nest, self._accesses = outer
        self.known |= {x: y for x, y in outside.items() if starts[x][0] is x}
        self.known.update(zip((finals[x] for x in kept), results, strict=True))

    def write(self, x: Node) -> Node:
        new = super().write(x)
        if x in self._accesses and new.writes:
            self._accesses[new] = self._accesses[x]
        return new

    def load(self, x: Node) -> Node:
        buffer = self.value(x.args[0])
        while self._nest and x in self._accesses and (store := self._accesses.get(buffer)):
            if _is_same_entry(self._accesses[x], store):
                return buffer.args[2]
            if meeting(self._accesses[x], store, self._nest.shape) is not None:
                break
            buffer = buffer.args[0]
        return self.b.load(buffer, self.values(x.args[1:]))
