"""From a user's function to a program, and from a program to a graph."""

from jaxkern.frontend import rules  # noqa: F401  (it fills the registry)
