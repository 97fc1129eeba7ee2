"""`fuse`: finds the kernels in a jaxpr.

`flow.py` opens the jaxpr into steps, and `threads.py` finds the axes that pass through each.
`regions.py` groups the steps along those, and `pieces.py` without any. `cuts.py` makes one item's
program of a group, `offers.py` prices it, and `choosing.py` takes the best. `plan.py` puts them in
place, when `core.py`'s primitive is lowered.
"""

from jaxkern.fusion import lowering, rules  # noqa: F401  (they register rules)
from jaxkern.fusion.core import fused_p, run
from jaxkern.fusion.plan import Plan
from jaxkern.fusion.report import kernels_of, refusals_of, some

__all__ = ["Plan", "fused_p", "kernels_of", "refusals_of", "run", "some"]
