"""What a call came to, kept on disk so that another process need not expand its program again."""

import dataclasses
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkern.cpu import cache, compiler, store
from jaxkern.frontend.fingerprint import fingerprint
from jaxkern.frontend.program import Call
from jaxkern.ir.graph import Shape


@dataclasses.dataclass(frozen=True)
class Plan:
    """A loaded kernel, and what the handler is told with it.

    Attributes:
      axes: the row's axes, or for a kernel of items, the strides of every argument.
      tables: the constants that are passed after the operands.
      is_long: as in `dispatch.py`.
      schedule: who runs an item, in words.
      loses: as in `Launch`.
    """

    key: str
    shape: Shape
    axes: Shape
    tables: Sequence[np.ndarray]
    is_long: bool
    schedule: str = ""
    loses: bool = False


def name_of(call: Call, operands: Sequence[Any], form: str) -> str | None:
    """Covers all that decides the plan."""
    if not (program := fingerprint(call.program)):
        return None
    fields = {key: x for key, x in vars(call).items() if key not in ("program", "backend")}
    text = repr((program, fields, form, [x.shape for x in operands]))
    return f"{cache.key_of(text, compiler.target(), compiler.users_flags())}.plan"


def recall(name: str) -> Plan | None:
    """The folder is as trusted as the libraries in it, so it may hold pickles."""
    with store.user_folder(is_needed=False) as folder:
        content = folder and store.fetch(folder, name)
    plan = pickle.loads(content) if content else None
    return plan if plan and cache.is_found(plan.key) else None


def keep(name: str, plan: Plan) -> None:
    if not store.prebuilt(plan.key):
        with store.user_folder(is_needed=False) as folder:
            if folder:
                store.put(folder, name, pickle.dumps(plan))
