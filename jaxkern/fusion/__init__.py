"""`fuse`: finds the kernels in a jaxpr.

`flow.py` says which steps may go into a kernel. `regions.py` groups them along the axes that the
front end finds passing through them, and `pieces.py` without any. `cuts.py` makes a call of a
group, `offers.py` prices it, and `choosing.py` takes the best. `plan.py` puts them in
place, when `core.py`'s primitive is lowered.
"""

from jaxkern.fusion import lowering, rules  # noqa: F401  (they register rules)
from jaxkern.fusion.core import fused_p, run
from jaxkern.fusion.plan import Plan
from jaxkern.fusion.report import kernels_of, refusals_of, some

__all__ = ["Plan", "fused_p", "kernels_of", "refusals_of", "run", "some"]
