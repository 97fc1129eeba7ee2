"""Forces each form that a call can run in. No other part of the differential test knows how.

A form's thresholds and prices are patched away. Its tests of what is legal stay, so it may refuse.
"""

import contextlib
import dataclasses
import functools
import math
from unittest import mock

import harness
import jax.numpy as jnp

from jaxkern import cpu
from jaxkern.cpu import launcher
from jaxkern.frontend import expand, scope, steps
from jaxkern.primitive import route
from jaxkern.schedule import choice, strategy
from jaxkern.schedule.forms import blocks, entries, rows
from jaxkern.schedule.launch import ITEM_IN_EACH_LANE, Launch

# What a launch's summary says. That of passes over elements or rows says none of these.
ITEM = ITEM_IN_EACH_LANE
ROWS = "lanes along an item's row"
ALONE = "for each "
PASSES = "passes"


@dataclasses.dataclass(frozen=True)
class Form:
    """A way to run a function of one item.

    Attributes:
      entry: "vmap", "rowwise", "fuse", or "fuse_vmap" for `fuse` around `jax.vmap`.
      lanes: what a lane must hold. None leaves that to the strategy.
      small: the one size of `expand.SMALL_SIZES` that it may unroll to.
      group: for an item alone, one of `GROUPS`.
      pieces: `fuse` takes every piece, and otherwise every region.
    """

    entry: str
    lanes: str | None = None
    small: int | None = None
    group: str | None = None
    pieces: bool = False

    @property
    def may_refuse(self):
        """Whether some programs that have a native form do not have this one."""
        return self.lanes not in (None, ITEM, ALONE) or self.entry.startswith("fuse")


STRIPS = {
    "worth_stripping": 0,
    "strip_bytes": 64,
    "least_strips": 2,
    "most_repeated": math.inf,
    "long_rest": 2,
}
# For each way to run an item alone: what changes in a CPU's target, and the threads on a GPU.
GROUPS = {
    "group": ({}, 128),
    # Its edges stay in the one body, and no nest is unrolled or merged.
    "plain": ({"cut_nodes": (0, 0), "unrolled_nodes": 0, "merged_nodes": 0, "small_nodes": 0}, 32),
    "machine": ({"worth_sharing": 1, "least_shared": 0, "shared_part": 0, "least_tasks": 2}, None),
    # Some nests are shared, and the rest is cut into functions.
    "pieces": (
        {"worth_sharing": 300, "least_shared": 300, "shared_part": 0, "least_tasks": 2},
        512,
    ),
    # Whatever one nest passes to another goes in strips of a row or two.
    "strips": (STRIPS | {"merged_nodes": 0, "small_nodes": 0}, 128),
    # All the items along the last batch axis are one.
    "joined": ({}, None),
    # Several are, and what they share is summed within each block and then across them.
    "blocks": ({}, 1024),
    # Every axis of 2 or more is in a nest.
    "short": ({"long_rest": 1, "worth_turning": 0}, 256),
}
FORMS = {
    "chosen": Form("vmap"),
    **{f"item_{n}": Form("vmap", ITEM, n) for n in expand.SMALL_SIZES},
    "rows": Form("vmap", ROWS),
    **{name: Form("vmap", ALONE, group=name) for name in GROUPS},
    "passes": Form("rowwise", PASSES),
    **{f"row_in_lane_{n}": Form("rowwise", ITEM, n) for n in expand.SMALL_SIZES},
    "row_alone": Form("rowwise", ALONE, group="group"),
    "fuse": Form("fuse"),
    "fuse_vmap": Form("fuse_vmap"),
    "fuse_rows": Form("fuse_vmap", ROWS),
    "fuse_pieces": Form("fuse_vmap", pieces=True),
    "fuse_alone": Form("fuse", ALONE, group="machine"),
}


def _always(value):
    return lambda *args: value


# With no other way to try, an item that is too large for a lane is refused.
_IN_LANES = [(choice, "may_gain_alone", _always(False)), (choice.Choice, "_estimates", _always(()))]
_NO_ROWS = [(entries, "as_rows", _always(None))]
_WITHOUT_OTHERS = {
    ITEM: _IN_LANES + _NO_ROWS,
    PASSES: _IN_LANES + _NO_ROWS,
    ROWS: [*_IN_LANES, (entries, "LONG_ROW", 2)],
}


def _alone(name):
    changes, threads = GROUPS[name]
    on_cpu = dataclasses.replace(cpu.TARGET.groups, worth_waking=0, **changes)
    target = dataclasses.replace(cpu.TARGET, groups=on_cpu, few_items=math.inf)
    if name == "pieces":
        target = dataclasses.replace(target, whole_statements=12, piece_statements=12)
    return [
        *_NO_ROWS,
        (choice, "may_gain_alone", _always(True)),
        (choice, "in_vector_lanes", _always(math.inf)),
        (launcher, "TARGET", target),
        (choice, "in_threads", _always(math.inf)),
        (choice, "in_groups", lambda item, axes, count, target: 1 + (count != threads)),
        (choice, "on_grids", _always(3 if threads else 0)),
        *[(scope, "VECTOR_AXIS", 2)] * (name == "short"),
        (blocks, "block_of", functools.partial(_block, name)),
    ]


def _block(name, call, operands):
    if name not in ("joined", "blocks") or call.size == 1 or steps.has_checks(call.program):
        return ()
    axis = max(d for d, n in enumerate(call.shape) if n > 1)
    length = call.shape[axis]
    size = length if name == "joined" else min(k for k in range(2, length + 1) if not length % k)
    return tuple(size if d == axis else 1 for d in range(len(call.shape)))


@dataclasses.dataclass
class Record:
    """The calls that were launched, and what each launch says of itself."""

    form: Form
    calls: list = dataclasses.field(default_factory=list)
    summaries: list = dataclasses.field(default_factory=list)

    @property
    def lanes(self):
        return [next((x for x in (ROWS, ITEM, ALONE) if x in y), PASSES) for y in self.summaries]

    def ran(self):
        """True if a kernel has the form, and False if the form was refused. Nothing else passes."""
        form = self.form
        assert self.lanes or form.entry.startswith("fuse"), "no kernel was launched"
        if form.lanes is None:
            return bool(self.lanes)
        # A call with no array is one of elements, whatever is forced.
        others = set(self.lanes) - {form.lanes, *(ITEM, PASSES) * (form.lanes != ALONE)}
        assert not others, f"{form} was forced, and a kernel has {others}"
        return form.lanes in self.lanes


def _graph_only(back, call, operands):
    expand.graph_of(call, "cpu")
    zeros = [(x.shape, x.dtype) for x in call.results()]
    return Launch(lambda *_: [jnp.zeros(*x) for x in zeros], ITEM * call.has_arrays, str)


def _raise(error):
    raise error


@contextlib.contextmanager
def forced(form, compiles=True):
    """Gives the `Record` of what is lowered inside. Without `compiles`, kernels give zeros."""
    record, choose = Record(form), strategy.launch

    def launch(back, call, operands):
        if call.axes and form.lanes in (ITEM, ALONE):
            found = rows.row_in_each_lane(lambda *args: choose(back, *args), call, operands)
        else:
            found = choose(back, call, operands)
        record.calls.append(call)
        record.summaries.append(found.summary)
        return found

    patches = [
        (strategy, "launch", launch),
        # Otherwise a crash would pass for a refusal.
        (route, "our_fault", _raise),
        *(_alone(form.group) if form.group else _WITHOUT_OTHERS.get(form.lanes, ())),
    ]
    if form.small:
        patches.append((expand, "SMALL_SIZES", (form.small,)))
    if not compiles and not form.group:
        patches.append((strategy, "_in_lanes", _graph_only))
    with contextlib.ExitStack() as stack:
        stack.enter_context(harness.kernels_win(pieces=form.pieces))
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield record
