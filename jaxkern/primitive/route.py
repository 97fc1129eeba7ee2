"""The choice of back end for one call, and what happens when it cannot be native."""

import contextlib
import dataclasses
import functools
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxkern import cpu, errors, gpu
from jaxkern.errors import (
    ByDesign,
    FallbackWarning,
    OurFault,
    Unsupported,
    UnsupportedHere,
)
from jaxkern.frontend import inline, steps
from jaxkern.frontend.program import Call, Origin
from jaxkern.frontend.signs import with_fixed_signs
from jaxkern.frontend.widen import widened
from jaxkern.primitive import checks, equality, foreign, keys, sharding
from jaxkern.schedule import strategy
from jaxkern.schedule.back_end import BackEnd
from jaxkern.schedule.launch import Launch
from jaxkern.schedule.price import Price, xla

# How a call runs, and if that is a fallback, why.
Outcome = tuple[Launch, Unsupported | None]

WITH_DERIVATIVE = "XLA runs it and its derivative as fast"
_warned_here: set[str] = set()
# Part of jit's cache key, so that what is being explained is traced again.
_notes = jax.make_user_context(None)


@dataclasses.dataclass(eq=False)
class _Notes:
    lines: list[str] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def noting() -> Iterator[list[str]]:
    """Gives a list that the fallbacks found in tracing are described in, with no other effect."""
    with _notes(notes := _Notes()):
        yield notes.lines


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a call will run.

    Attributes:
      devices: how many devices share the call, leaving out those that shard_map has split it over.
      gpus: those that it may be compiled for, if they are known.
      is_whole: the computation has nothing else.
    """

    platform: str
    devices: int
    exported: bool = False
    gpus: Sequence[Any] = ()
    is_whole: bool = False

    def back_end(self, backend: str) -> BackEnd:
        if backend == "interpret" or self.platform in ("cuda", "gpu"):
            return gpu.launcher
        if self.platform != "cpu":
            raise ByDesign(f"there is no back end for {self.platform}", "use a CPU or a CUDA GPU")
        return cpu.launcher


def run(call: Call, operands: Sequence[Any], error: Unsupported | None) -> list[Any]:
    """Binds the primitive, unless there is a reason why it cannot carry the program."""
    foreign.notice_sparsify()
    if error is None:
        return keys.bind(call, operands)
    fall_back(call.program.origin, call.backend, error)
    return inline.run_apart(call, *operands)


def choose(call: Call, operands: Sequence[Any], site: Site) -> Outcome:
    """Under `auto`, the kernel must win."""
    if call.is_chosen is False:
        return plain(call, WITH_DERIVATIVE), None
    launch, error = offer(call, operands, site)
    if call.backend == "auto" and not (call.is_chosen or launch.price.wins):
        handover, items = site.back_end(call.backend).prices.handover, call.size // call.row_length
        every = xla.opened(call.program).steps
        spared = site.is_whole and not launch.is_long and handover(every, items)
        if not (Price(launch.price.ours, launch.price.xla + spared).wins or must_be_native(call)):
            return plain(call, str(error := slower(launch.price))), error
    return (launch, error) if launch.plain else prepared(call, launch)


def offer(call: Call, operands: Sequence[Any], site: Site) -> Outcome:
    """The kernel whatever its price, with nothing compiled yet."""
    if call.backend == "xla":
        return plain(call, 'backend("xla") is set'), None
    if call.size == 0:
        return plain(call, "there are no elements"), None
    return _attempt(call, functools.partial(_native, call, operands, site))


def prepared(call: Call, launch: Launch) -> Outcome:
    def compiled() -> Launch:
        launch.prepare()
        return launch

    return _attempt(call, compiled)


def must_be_native(call: Call) -> bool:
    """Another call may compute its values too, and only two kernels are sure to agree."""
    return equality.may_meet_a_copy(steps.opened(call.program))


def slower(price: Price) -> ByDesign:
    return ByDesign(f"XLA runs it as fast ({price})", 'use backend("native")')


def _attempt(call: Call, make: Callable[[], Launch]) -> Outcome:
    try:
        return make(), None
    except Unsupported as error:
        return plain(call, str(error)), error
    except errors.BadSetting:
        raise
    except Exception as error:
        return plain(call, str(fault := our_fault(error))), fault


def our_fault(error: Exception) -> OurFault:
    """JAX has accepted the program by now, so whatever else goes wrong is not the user's doing."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    fault = OurFault(f"{type(error).__name__} in {place.name}(): {error}")
    fault.__cause__ = error
    return fault


def refusal(backend: str, error: Unsupported) -> str:
    """What happens to a call, in words that follow its name."""
    if backend not in ("native", "interpret"):
        return f"runs as plain XLA, because {error}. To run it natively, {error.fix}."
    return (
        f'cannot run under backend("{backend}"), because {error}. '
        f'To run it there, {error.fix}. backend("auto") runs it as plain XLA.'
    )


def fall_back(origin: Origin, backend: str, error: Unsupported) -> None:
    """Raises under `native` and `interpret`. Otherwise warns, once for each cause."""
    message = f"{origin.name}() {refusal(backend, error)}"
    if notes := _notes.value:
        notes.lines.append(message)
        return
    if backend in ("native", "interpret"):
        raise NotImplementedError(message) from error.__cause__
    warned = _warned_here if isinstance(error, UnsupportedHere) else origin.warned
    # A compiler's output, which follows the first line, names temporary files. Another size is the
    # same cause.
    cause = re.sub(r"\b\d[\d,]*", "", error.cause.partition("\n")[0])
    if backend == "auto" and not isinstance(error, ByDesign) and cause not in warned:
        warned.add(cause)
        stack = (errors.Line(x.f_code.co_filename, n) for x, n in traceback.walk_stack(None))
        line = error.line or errors.user_line(stack) or errors.Line("<unknown>", 0)
        warnings.warn_explicit(message, FallbackWarning, *line)


def plain(call: Call, reason: str) -> Launch:
    def run(*operands: Any) -> list[Any]:
        program = with_fixed_signs(widened(call.program))
        return inline.run_apart(call.replace(program=program), *operands)

    return Launch(run, f"plain XLA, because {reason}", str, plain=True)


def _native(call: Call, operands: Sequence[Any], site: Site) -> Launch:
    if site.exported:
        raise ByDesign("it is being exported", "compile it in the process that runs it")
    if site.platform in ("cuda", "gpu") and call.backend != "interpret":
        gpu.check_devices(site.gpus)
    if site.devices == 1:
        return _on_one_device(call, operands, site)
    mesh = sharding.mesh_of(operands)
    if sharding.explicit_devices(mesh) != site.devices:
        raise ByDesign("XLA partitions it by itself", "use Explicit mesh axes or jax.shard_map")
    placement = sharding.placement_of(call, operands)
    if any(placement[d] for d in call.axes):
        raise ByDesign("its rows are split over devices", "shard only the other axes")
    if sharding.splits_items(call, operands):
        raise ByDesign("its items are split over devices", "shard only the batch axes")
    launch = _on_one_device(*sharding.shard_of(call, operands, mesh, placement), site)
    run = sharding.on_each_shard(launch.run, call, mesh, placement)
    return dataclasses.replace(launch, run=run).noted(f"on each of {site.devices} shards")


def _on_one_device(call: Call, operands: Sequence[Any], site: Site) -> Launch:
    launch = functools.partial(strategy.launch, site.back_end(call.backend))
    if steps.has_checks(call.program):
        return checks.checked(launch, plain(call, "a run-time check has fired"), call, operands)
    return launch(call, operands)
