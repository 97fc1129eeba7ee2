"""The numbers that change how fast a GPU's kernel runs or compiles. They suit an H100.

A cost is the sum of `Spec.cost` over some operations: rough instructions.
"""

from jaxkern.ir.ops import Op
from jaxkern.schedule.target import ThreadTarget

TARGET = ThreadTarget(
    groups=None,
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
