"""The numbers that change how fast a GPU's kernel runs or compiles. They suit an H100.

A cost is the sum of `Spec.cost` over some operations: rough instructions.
"""

import math

from jaxkern.gpu.figures import KERNEL
from jaxkern.ir.ops import Op
from jaxkern.schedule.target import GroupTarget, ThreadTarget

# cpu/target.py says what these are for.
_GROUPS = GroupTarget(
    spreads_nests=True,
    enough_items=1 << 18,
    long_axis=32,
    priced_steps=3000,
    # A thread's code is scalar already.
    scalar_items=0,
    # Neighbouring threads may as well take the entries of a short axis, and then they coalesce.
    tiny_axis=1,
    short_axis=27,
    long_rest=1024,
    unrolled_nodes=3000,
    small_nodes=200,
    merged_nodes=2000,
    merged_totals=24,
    epilogue_nodes=100,
    # A block of a large product should fit in shared memory.
    block_bytes=32 << 10,
    block_rows=16,
    # The strips of a stencil would go one after another, and leave most of the machine idle.
    worth_stripping=math.inf,
    strip_bytes=0,
    least_strips=0,
    most_repeated=1,
    scattered_access=0.25,
    turned_access=0.25,
    worth_turning=4,
    # Whatever its pitch, a matrix that is read this often is worth a place in shared memory.
    worth_packing=8,
    packed_pitch=1,
    tiles=((150, 4), (400, 2)),
    tile_side=4,
    busy_totals=8,
    registers=64,
    gathered_run=1,
    # Steps that a thread takes together, so that several loads are in flight.
    sets_of_totals=((100, 4), (300, 2)),
    # Threads go their own ways at an edge, and no loop is cut for them or shared in another way.
    abreast=(),
    cut_nodes=(0, 0),
    worth_sharing=0,
    least_shared=0,
    worth_waking=0,
    shared_part=0,
    least_tasks=0,
)

TARGET = ThreadTarget(
    groups=_GROUPS,
    sure_gain=0.8,
    # XLA's tensor cores are faster at the products that joined items would have.
    joins_items=False,
    # Atomic additions to few entries wait for each other, and their order does not repeat.
    copies_sums=True,
    # With an operand for each entry of its tables, a kernel of elements has wide loads.
    splits_tables=True,
    # Estimates are in cycles. So many lanes start an instruction in each, in all and in one core,
    # and a warp that is alone waits this many for each result.
    lanes=132 * 128,
    core_lanes=128,
    latency=4,
    # Instructions that a barrier is worth, and an atomic addition that others contend for.
    barrier=10,
    atomic=40,
    launch=round(KERNEL["launch"] / KERNEL["cycle"]),
    # The threads that an item may have, and the shared memory of their block. Turing has 64 KiB.
    group_sizes=(32, 128, 256, 512, 1024),
    group_scratch=60 << 10,
    # For one large item: a block, the threads that keep the machine busy, and the most that a
    # position of 32 bits can count.
    grid_threads=256,
    busy_threads=1 << 17,
    most_grid_threads=1 << 29,
    # libdevice writes each of these as a hundred instructions or more, with a branch for large
    # arguments. Past this many uses, the compiler takes seconds over them.
    long_maths=frozenset({Op.SIN, Op.COS, Op.TAN, Op.POW, Op.FMOD}),
    inlined_maths=64,
    # The assembler's time grows faster than a function does. A kernel of more statements than the
    # first, which spills its registers anyway, is cut into functions of about the second.
    whole_statements=16_000,
    piece_statements=2000,
    # Mosaic's blocks are multiples of the first. The second still leaves a thread 128 registers.
    least_threads=128,
    most_threads=512,
    # An H100 has 132 cores. It is idle with fewer blocks than the first, and full with the second.
    few_blocks=128,
    many_blocks=2048,
    # CUDA's limit on the first dimension of a grid.
    most_blocks=2**31 - 1,
    # The widest load. One for each thread reaches the bandwidth of a copy, but a thread that goes
    # on to wait for others, or to loop, needs two in flight.
    access_bytes=16,
    flight_bytes=32,
    # What a thread may hold of its rows: half of its 128 registers.
    most_elements=32,
    held_bytes=256,
    # Each element that a thread holds has code of its own, which may cost this much in all.
    unrolled_cost=6000,
    # Up to this cost a kernel waits on memory. Past it, wide loads gain nothing.
    cheap_cost=200,
    # Neighbours in memory that a block keeps together: two sectors at least, and better a line.
    least_run_bytes=64,
    good_run_bytes=128,
    # Small items go through this much shared memory, if they cost so little for each entry.
    staged_bytes=24 << 10,
    staged_cost=40,
    # Each partial sum covers this many elements, so the partials are a small fraction of the input.
    least_depth=16,
    # Adding in sequence loses accuracy, so a thread's loop has no more steps than this.
    most_steps=256,
    # So few partial sums cost less than another kernel would.
    few_partials=2**16,
    # Shared memory for sums across warps. With no more, it does not limit the blocks on a core.
    group_bytes=8 << 10,
    # The driver reserves a stack for every thread that the card can hold, outside XLA's pool: for
    # this size, 0.5 GiB. Scratch in the device's memory is no slower.
    stack_bytes=2 << 10,
    # Past the first, a block takes several groups of items in turn and reuses its scratch.
    ample_scratch=1 << 30,
    most_scratch=4 << 30,
)
