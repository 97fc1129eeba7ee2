"""What the scheduler asks of a machine. Each back end's `target.py` gives the numbers, and why."""

import dataclasses
from collections.abc import Sequence

from jaxkern.ir.ops import Op

# Pairs of a limit and what is chosen up to that limit, with the limits ascending.
Ladder = Sequence[tuple[int, int]]


def climb(ladder: Ladder, amount: int, beyond: int) -> int:
    return next((choice for limit, choice in ladder if amount <= limit), beyond)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupTarget:
    """For an item that runs alone."""

    spreads_nests: bool
    # Whether to price it.
    enough_items: int
    long_axis: int
    priced_steps: int
    scalar_items: int
    # Reshaping and merging nests.
    tiny_axis: int
    short_axis: int
    long_rest: int
    unrolled_nodes: int
    small_nodes: int
    merged_nodes: int
    merged_totals: int
    epilogue_nodes: int
    block_bytes: int
    block_rows: int
    worth_stripping: float
    strip_bytes: int
    least_strips: int
    most_repeated: float
    # Axes and layouts.
    scattered_access: float
    turned_access: float
    worth_turning: int
    worth_packing: int
    packed_pitch: int
    # Loops.
    tiles: Ladder
    tile_side: int
    busy_totals: int
    registers: int
    gathered_run: int
    sets_of_totals: Ladder
    abreast: Ladder
    cut_nodes: tuple[int, int]
    worth_sharing: int
    least_shared: int
    worth_waking: int
    shared_part: float
    least_tasks: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    groups: GroupTarget
    sure_gain: float
    # Forms.
    joins_items: bool
    copies_sums: bool
    splits_tables: bool
    # Code.
    long_maths: frozenset[Op]
    inlined_maths: int
    inlined_accesses: int = 0
    access_bytes: int
    whole_statements: int
    piece_statements: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorTarget(Target):
    """A CPU: each thread runs vectors, whose lanes go in step."""

    narrowest_vector: int
    widest_vector: int
    # Prices.
    misses: Ladder
    long_nest: int
    plain_lanes: float
    transposed_access: float
    # Sweeps along a row.
    worth_keeping: int
    worth_hoisting: int
    unrolling: Ladder
    unrolled_stores: int
    unrolled_passes: int
    long_chain: range
    abreast: int
    longest_row_program: int
    hides_prefetch: int
    # Loops and items.
    together: Ladder
    peeled_operations: int
    long_run: int
    few_items: int
    least_groups: int
    lane_sums: int
    # Memory.
    written_table: int
    longest_table: int
    cache_ways: int
    cache_way_bytes: int
    hides_misses: int
    round_pitch: int
    long_buffer: int
    buffer_gap: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThreadTarget(Target):
    """A GPU: blocks of threads, each of which goes its own way."""

    # Prices.
    lanes: int
    core_lanes: int
    latency: int
    barrier: int
    atomic: int
    launch: int
    # Items that run alone.
    group_sizes: Sequence[int]
    group_scratch: int
    grid_threads: int
    busy_threads: int
    most_grid_threads: int
    # Blocks.
    least_threads: int
    most_threads: int
    few_blocks: int
    many_blocks: int
    most_blocks: int
    # What one thread takes.
    flight_bytes: int
    most_elements: int
    held_bytes: int
    unrolled_cost: int
    cheap_cost: int
    # Coalescing.
    least_run_bytes: int
    good_run_bytes: int
    staged_bytes: int
    staged_cost: int
    # Sums.
    least_depth: int
    most_steps: int
    few_partials: int
    # Memory.
    group_bytes: int
    stack_bytes: int
    ample_scratch: int
    most_scratch: int
