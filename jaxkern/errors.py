"""What jaxkern raises and warns about, and how it finds the user's line."""

import os
import sysconfig
from collections.abc import Iterable
from typing import NamedTuple

import jax

_OUR_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (__file__, jax.__file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))


class FallbackWarning(UserWarning):
    """A kernel runs as plain XLA, for a reason that the user can mend."""


class BadSetting(ValueError):
    """An environment variable has a value that it cannot take."""


class Line(NamedTuple):
    path: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.number}"


class Unsupported(Exception):
    """A back end cannot run a program. The lowering turns this into a fallback or an error."""

    def __init__(self, cause: str, fix: str = "rewrite it in supported operations") -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix
        self.line: Line | None = None

    def __str__(self) -> str:
        return f"{self.cause} ({self.line})" if self.line else self.cause


class UnsupportedHere(Unsupported):
    """The machine is the cause, so one warning covers every kernel."""


class ByDesign(Unsupported):
    """Plain XLA is the right way to run here, so there is nothing to warn about."""


class TooLargeForLane(Unsupported):
    """The item may still run alone."""

    def __init__(self) -> None:
        super().__init__("its item is too large for a lane")


class NotARow(Unsupported):
    """The program cannot run as passes over its row. It may still run with a row in each lane."""


class InsideLoop(NotARow):
    def __init__(self) -> None:
        super().__init__("it reduces over the row inside a loop")


class OurFault(Unsupported):
    """The program is valid, and jaxkern failed on it."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"of a bug in jaxkern, not in your program: {what}",
            "report it to jaxkern with this message and the kernel",
        )


def is_ours(path: str) -> bool:
    """Whether a file is JAX's or jaxkern's."""
    return path.startswith(_OUR_FOLDERS)


def is_library(path: str) -> bool:
    installed = any(folder in path for folder in _PACKAGE_FOLDERS)
    return installed or is_ours(path) or path.startswith((_STANDARD_LIBRARY, "<frozen "))


def user_line(frames: Iterable[Line]) -> Line | None:
    """The innermost line of the user's own. If all their code is installed, of any package."""
    others = [frame for frame in frames if not is_ours(frame.path)]
    installed = (x for x in others if any(folder in x.path for folder in _PACKAGE_FOLDERS))
    return next((x for x in others if not is_library(x.path)), None) or next(installed, None)
