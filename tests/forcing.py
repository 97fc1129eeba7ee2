"""Forces each form that a call can run in. No other part of the differential test knows how.

A form's thresholds and prices are patched away. Its tests of what is legal stay, so it may refuse.
"""

import contextlib
import dataclasses
import math
from unittest import mock

import jax.numpy as jnp

from jaxkern import cpu, gpu
from jaxkern.frontend import expand
from jaxkern.frontend.launch import Launch
from jaxkern.fusion import costs
from jaxkern.primitive import entries, forms, route, sampling, strategy

# How a launch's summary ends. That of passes over elements or rows has none of these.
ITEM = "an item in each lane"
LONGEST_AXIS = "lanes along an item's longest axis"
ENTRY = "an entry of a result in each lane"
PASSES = "passes"


@dataclasses.dataclass(frozen=True)
class Form:
    """A way to run a function of one item.

    Attributes:
      entry: "vmap", "rowwise", "fuse", or "fuse_vmap" for `fuse` around `jax.vmap`.
      lanes: what a lane must hold. None leaves that to the strategy.
      small: the one size of `expand.SMALL_SIZES` that it may unroll to.
    """

    entry: str
    lanes: str | None = None
    small: int | None = None

    @property
    def may_refuse(self):
        """Whether some programs that have a native form do not have this one."""
        return self.lanes not in (None, ITEM) or self.entry.startswith("fuse")


FORMS = {
    "chosen": Form("vmap"),
    **{f"item_{n}": Form("vmap", ITEM, n) for n in expand.SMALL_SIZES},
    "longest_axis": Form("vmap", LONGEST_AXIS),
    "entry": Form("vmap", ENTRY),
    "passes": Form("rowwise", PASSES),
    **{f"row_in_lane_{n}": Form("rowwise", ITEM, n) for n in expand.SMALL_SIZES},
    "fuse": Form("fuse"),
    "fuse_vmap": Form("fuse_vmap"),
    "fuse_longest_axis": Form("fuse_vmap", LONGEST_AXIS),
}


def _none(*args):
    return None


_WITHOUT_OTHERS = {
    ITEM: [(entries, "long_axis_as_row", _none), (sampling, "entry_in_each_lane", _none)],
    LONGEST_AXIS: [
        (entries, "LONG_ROW", 2),
        (entries, "_LONG_AXIS", 2),
        (entries, "_FEW_ITEMS", math.inf),
        (sampling, "entry_in_each_lane", _none),
    ],
    ENTRY: [
        (entries, "long_axis_as_row", _none),
        (sampling, "_LONG_AXIS", 1),
        (sampling, "_COST_PER_EQUATION", math.inf),
        (sampling, "_MOST_COST", math.inf),
        (sampling, "_adds_few_terms", _none),
    ],
}
_WITHOUT_OTHERS[PASSES] = _WITHOUT_OTHERS[ITEM]


@dataclasses.dataclass
class Record:
    """The calls that were launched, and what the lanes of each held."""

    form: Form
    calls: list = dataclasses.field(default_factory=list)
    lanes: list = dataclasses.field(default_factory=list)

    def ran(self):
        """True if a kernel has the form, and False if the form was refused. Nothing else passes."""
        form = self.form
        assert self.lanes or form.entry.startswith("fuse"), "no kernel was launched"
        if form.lanes is None:
            return bool(self.lanes)
        # A call with no array is one of elements, whatever is forced.
        others = set(self.lanes) - {form.lanes, ITEM, PASSES}
        assert not others, f"{form} was forced, and a kernel has {others}"
        return form.lanes in self.lanes


def _graph_only(call, operands, interpret=False):
    expand.graph_of(call, "cpu")
    return Launch(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in call.results()], "", str)


def _raise(error):
    raise error


@contextlib.contextmanager
def forced(form, compiles=True):
    """Gives the `Record` of what is lowered inside. Without `compiles`, kernels give zeros."""
    record, choose = Record(form), strategy.launch

    def launch(call, operands, platform):
        if call.axes and form.lanes == ITEM:
            found = forms.row_in_each_lane(lambda *args: choose(*args, platform), call, operands)
        else:
            found = choose(call, operands, platform)
        record.calls.append(call)
        named = (x for x in (ITEM, LONGEST_AXIS, ENTRY) if found.summary.endswith(x))
        record.lanes.append(next(named, PASSES))
        return found

    patches = [
        (strategy, "launch", launch),
        # Otherwise a crash would pass for a refusal.
        (route, "our_fault", _raise),
        (costs.Estimate, "wins", True),
        *_WITHOUT_OTHERS.get(form.lanes, ()),
    ]
    if form.small:
        patches.append((expand, "SMALL_SIZES", (form.small,)))
    if not compiles:
        patches += [(cpu, "launch", _graph_only), (gpu, "launch", _graph_only)]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield record
