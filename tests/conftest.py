"""Settings for a run of the whole suite in one process."""

import gc

# JAX's caches keep millions of objects alive, and each full collection walks them all.
gc.set_threshold(100_000, 20, 100)


def pytest_itemcollected(item):
    # The tests themselves do not import pytest, because Bazel runs them without it.
    for marker in "exhaustive", "slow":
        if any(hasattr(x, f"is_{marker}") for x in (item.function, item.cls)):
            item.add_marker(marker)
