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
from jaxkern.schedule.price import Price


@dataclasses.dataclass(frozen=True)
class Plan:
    """A kernel, and what the handler is told with it.

    Attributes:
      axes: the row's axes, or for a kernel of items, the strides of every argument.
      tables: the constants that are passed after the operands.
      is_long: as in `dispatch.py`.
      schedule: who runs an item, in words.
      key: that of its code, once it has been compiled.
    """

    shape: Shape
    axes: Shape
    tables: Sequence[np.ndarray]
    is_long: bool
    price: Price
    schedule: str = ""
    key: str = ""


def name_of(call: Call, operands: Sequence[Any], form: str) -> str | None:
    """Covers all that decides the plan."""
    if not (program := fingerprint(call.program)):
        return None
    unseen = ("program", "backend", "is_chosen")
    fields = {key: x for key, x in vars(call).items() if key not in unseen}
    text = repr((program, fields, form, [x.shape for x in operands]))
    return f"{cache.key_of(text, compiler.target(), compiler.users_flags())}.plan"


def recall(name: str | None) -> Any:
    """The folder is as trusted as the libraries in it, so it may hold pickles."""
    with store.user_folder(is_needed=False) as folder:
        content = name and folder and store.fetch(folder, name)
    return pickle.loads(content) if content else None


def keep(name: str | None, plan: object) -> None:
    with store.user_folder(is_needed=False) as folder:
        if name and folder:
            store.put(folder, name, pickle.dumps(plan))
