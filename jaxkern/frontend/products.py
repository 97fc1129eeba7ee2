"""The kinds of matrix product that have schedules of their own."""

from collections.abc import Iterator

from jaxkern.frontend import steps
from jaxkern.frontend.batches import Batch
from jaxkern.frontend.folding import MOST_REPEATED_TERMS, NARROW

# A product is made in blocks, and never kept, if each of its sides is this many times its terms.
SCORES_EXPANSION = 4
# An element-wise step costs about this many multiply-adds for each entry.
_OTHER_WORK = 2


def are_scores(rows: int, columns: int, terms: int) -> bool:
    """Whether a product of matrices is much larger than they are, as in attention."""
    is_larger = min(rows, columns) >= SCORES_EXPANSION * terms
    return is_larger and NARROW < terms <= MOST_REPEATED_TERMS


def is_thin(rows: int, columns: int, terms: int) -> bool:
    """Whether it is one of a vector and a matrix."""
    return min(rows, columns) == 1 and min(max(rows, columns), terms) > NARROW


def _work(block: steps.Block, batch: Batch) -> Iterator[tuple[int, bool]]:
    for step in block.steps:
        runs = step.params.get("length", 1)
        yield from ((runs * n, flag) for body in step.bodies for n, flag in _work(body, batch))
        if step.name == "dot_general" and is_thin(*(sides := batch.sides(step))):
            yield batch.size(step.output) * sides[2], True
        elif step.rule and step.rule.is_elementwise:
            yield _OTHER_WORK * batch.size(step.output), False


def thin_work(block: steps.Block, batch: Batch | None = None) -> int:
    """The multiply-adds of its products of a vector and a matrix, if they outweigh its maths."""
    work = list(_work(block, batch or Batch()))
    thin = sum(n for n, flag in work if flag)
    return thin * (2 * thin > sum(n for n, _ in work))
