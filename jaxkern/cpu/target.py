"""The numbers that change how fast a CPU's kernel runs or compiles, and never what it computes.

A cost is the sum of `Spec.cost` over some operations: rough vector instructions.
"""

from jaxkern.cpu.expressions import LIBRARY
from jaxkern.schedule.target import GroupTarget, VectorTarget

_GROUPS = GroupTarget(
    # A vector runs along one axis of a nest, where a GPU's threads spread over all of them.
    spreads_nests=False,
    # So many items fill the lanes of several threads. They may still gain alone if they have an
    # axis this long. A program of more steps takes too long to expand twice.
    enough_items=32,
    long_axis=24,
    priced_steps=3000,
    # Up to so many items with no long axis have a thread each anyway, and run as scalar code.
    scalar_items=1,
    # An axis up to the first length is unrolled. So is one up to the second, if its steps share
    # work or differ from each other, and the other axes have this many steps. The body must stay
    # this small.
    tiny_axis=4,
    short_axis=27,
    long_rest=128,
    unrolled_nodes=3000,
    # So many nodes cost less than a loop of their own does.
    small_nodes=40,
    # A longer body only spills more. So do more totals than this: AVX2 has 16 registers.
    merged_nodes=2000,
    merged_totals=12,
    # Each entry of a product's tile has its own copy of what follows it, so that must be short.
    epilogue_nodes=20,
    # A large product is made in blocks of about this size, a few of which fit the second cache.
    # Their rows are a multiple of the next number, and so whole tiles whichever way those lie.
    block_bytes=192 << 10,
    block_rows=48,
    # With its operands, a stencil that passes so many bytes leaves the cache. It runs in strips of
    # about the next size, which the second holds, and of which threads need several each.
    worth_stripping=6 << 20,
    strip_bytes=256 << 10,
    least_strips=12,
    # The rows that strips repeat may multiply the work by this.
    most_repeated=1.25,
    # Instructions for each lane, if lanes do not touch neighbouring entries.
    scattered_access=1.5,
    # An array is copied with another axis last, for so many instructions an entry, if each entry
    # is then read this many times.
    turned_access=0.75,
    worth_turning=4,
    # An operand that is read this often is copied as it is, if its rows are no whole vectors, or
    # are a multiple of so many bytes apart and would crowd a few sets of the cache.
    worth_packing=16,
    packed_pitch=512,
    # Up to each cost of the loops inside a nest, so many of its steps share them, with at most the
    # next number along an axis. A fused multiply-add needs 8 totals to keep a core busy.
    tiles=((16, 12), (48, 4), (150, 2)),
    tile_side=4,
    busy_totals=8,
    registers=16,
    # So many gathers or scatters of neighbouring entries are one transposition in registers.
    gathered_run=4,
    # Up to each cost for a term, a total has so many parts, which do not wait for each other.
    sets_of_totals=((16, 4), (48, 2)),
    # The same for how many vectors go side by side through long maths, which is one chain in each.
    abreast=((120, 4), (400, 2)),
    # The most nodes that giving edges a body of their own may lead to: those of an outer axis, and
    # those of the innermost.
    cut_nodes=(700, 8000),
    # Handing a loop to a core nearby takes half a microsecond, and this cost is about three times
    # that. Once one nest is shared, so are those of the second cost. Where cores are far apart, the
    # runtime finds that out, and keeps such loops to one.
    worth_sharing=16_000,
    least_shared=3000,
    # In all they must take longer than to wake a thread, and be this part of their loop's work.
    worth_waking=250_000,
    shared_part=0.5,
    least_tasks=16,
)

TARGET = VectorTarget(
    groups=_GROUPS,
    # Items leave their lanes only for a price that is this share of the lanes', as both are rough.
    sure_gain=0.8,
    # Items that share a matrix are joined in blocks, whose products have tiles.
    joins_items=True,
    # Each thread has its own copy of a sum, and reads a shared table from its cache.
    copies_sums=False,
    splits_tables=False,
    # How code slows, as its scratch leaves each cache.
    misses=(
        (32 << 10, 4),
        (256 << 10, 5),
        (1 << 20, 6),
        (4 << 20, 9),
        (16 << 20, 14),
        (1 << 62, 20),
    ),
    # In a lane, nests have no tiles, no merging and no interior. If they have this many
    # instructions on average, they then take so many times as long.
    long_nest=1500,
    plain_lanes=1.35,
    # Instructions to take one entry of an item into its lane, or back.
    transposed_access=0.8,
    long_maths=LIBRARY,
    # Inlining more maths functions than this costs more in the compiler than it gains.
    inlined_maths=24,
    # The compiler's time grows faster than a function does. A kernel of more statements than the
    # first is cut into functions of about the second.
    whole_statements=5000,
    piece_statements=500,
    # In bytes: SSE2's and NEON's, and AVX-512's.
    narrowest_vector=16,
    widest_vector=64,
    # A store and a load from the cache cost about this much.
    worth_keeping=10,
    # Work on scalar operands alone is done once for a block, if it costs this much. That takes a
    # library of its own, so cheaper work is not worth it.
    worth_hoisting=24,
    # The most that a pass may cost and still take 4, 2 or 1 whole vectors in a turn of its loop.
    unrolling=((10, 4), (32, 2), (200, 1)),
    # With no sum to wait for, more vectors in a turn gain nothing.
    unrolled_stores=2,
    # With more passes than this, copies of their bodies cost more in the compiler than they gain.
    unrolled_passes=12,
    # A core looks only about a hundred operations ahead, so one long formula after another leaves
    # it waiting for each result in turn. A pass of such a cost interleaves this many vectors. A
    # costlier one has chains of its own.
    long_chain=range(33, 401),
    abreast=3,
    # With more operations, a row goes in each lane, where they can be compiled in pieces.
    longest_row_program=20_000,
    # A pass this costly leaves the memory system time to prefetch.
    hides_prefetch=16,
    # Each step of a loop waits for the last, so up to this many operations take 4 or 2 vectors at
    # once.
    together=((120, 4), (1000, 2)),
    # Up to this many operations, a kernel of items has a second body for its whole vectors.
    peeled_operations=400,
    # An access that goes lane by lane takes the compiler as long as a hundred other operations.
    inlined_accesses=16,
    # Lanes take the last axis, whose items are neighbours, if it has at least this many.
    long_run=32,
    # With more items than this, each thread has whole items, and their nests are never shared.
    few_items=64,
    # There should be this many groups of items, for the threads to share.
    least_groups=4,
    # Every instruction set can transpose pieces of this size in registers.
    access_bytes=16,
    # The sums of a shared array of up to this many entries are kept for each lane, in scratch.
    lane_sums=4096,
    # A kernel of items is passed a table of more entries than the first as an operand, which keeps
    # its source short. One of elements or rows has no such operands, so it holds up to the second.
    written_table=256,
    longest_table=10_000,
    # The first-level cache of most cores. Maths of this cost for each entry hides its misses.
    cache_ways=8,
    cache_way_bytes=4096,
    hides_misses=24,
    # Rows in scratch that would be a multiple of this many bytes apart get a line more.
    round_pitch=1024,
    # A gap of so many bytes for each lane keeps long buffers out of each other's sets in the cache.
    long_buffer=64,
    buffer_gap=40,
)
