"""Kernel or XLA: how long each would take, from the work that it does.

`vectors.py` and `threads.py` count the work of a scheduled kernel, on a CPU and on a GPU. `xla.py`
counts that of XLA on the same steps.
`tools/measure_costs.py` measures what a unit of each kind of work takes on a CPU.
"""

from jaxkern.schedule.price.work import Price, Work

__all__ = ["Price", "Work"]
