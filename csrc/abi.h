/* The contract between the runtime, compiled once, and each kernel, compiled on demand.
 *
 * A library exports a `jk_kernel` for each kernel in it. The runtime cuts the arrays into
 * blocks of rows and columns, and calls `run` on each. Such a kernel knows no shape. One whose
 * items are arrays knows their shapes and strides, and has `run_items` in its place.
 */
#pragma once

#define JK_ABI_VERSION 4

typedef __INT64_TYPE__ jk_int;

/* XLA's own numbers. */
typedef enum {
  JK_PRED = 1,
  JK_I8 = 2,
  JK_I16 = 3,
  JK_I32 = 4,
  JK_I64 = 5,
  JK_U8 = 6,
  JK_U16 = 7,
  JK_U32 = 8,
  JK_U64 = 9,
  JK_F16 = 10,
  JK_F32 = 11,
  JK_F64 = 12,
  JK_C64 = 15,
  JK_BF16 = 16,
  JK_C128 = 18
} jk_dtype;

enum {
  JK_ALL_STAGES = -1,
  JK_SLOT_BYTES = 64 /* Holds one vector on any target. */
};

/* An input or an output of a block. Vector k of row r is at data + r * row_step + k * vector_step.
 * A step of 0 broadcasts. A per-row operand is one whole vector for each row. */
typedef struct {
  char* data;
  jk_int row_step;
  jk_int vector_step;
  jk_int summed; /* Add to the output, as whole vectors of float32 or wider, instead of storing. */
} jk_operand;

typedef struct {
  const jk_operand* operands; /* Inputs, then outputs. */
  jk_int rows;
  jk_int columns;
  /* If set, a vector holds one column of several rows, and `row_step` moves to the next such group.
   * Otherwise a vector holds neighbouring columns of one row. */
  jk_int across;
  jk_int far; /* The arrays do not fit in the cache. */
  jk_int first_column;
  jk_int row_length;
  char* kept; /* `kept_bytes` for each lane of each vector of one row. */
  char* scratch;

  /* A row that is split over several blocks runs in stages. Stage s < `passes` writes the block's
   * share of the reductions of pass s to `partials`, and later stages read them, merged, from
   * `totals`. Both have a slot for each reduction of each row or group. Stage `passes` stores the
   * outputs that are rows, and the stage after it the others. */
  jk_int stage;
  jk_int resumes; /* `partials` already holds earlier columns: merge with it. */
  char* partials;
  const char* totals;
} jk_block;

/* Takes the steps of a loop from `first` up to `end`. Threads that run at once differ in `member`.
 */
typedef void (*jk_steps)(const void* closure, jk_int first, jk_int end, int member);

/* A run of evenly spaced items. */
typedef struct {
  char* const* operands; /* The first item of each input, and then of each output. */
  jk_int count;
  char* scratch;
  char* task_scratch; /* `task_bytes` for each member. */
  /* Takes all `count` steps of a loop, in any order and on any threads. */
  void (*share)(jk_steps run, const void* closure, jk_int count);
} jk_items;

typedef struct {
  jk_dtype dtype;
  int per_row;
} jk_port;

/* In elements. A summed output is given as doubles, to add to. */
typedef struct {
  jk_int step; /* From one item of a run to the next. */
  jk_int span; /* From an item's first element to just past its last. */
  int summed;
} jk_item_port;

typedef struct {
  int pass;
  void (*merge)(char* slot, const char* other);
} jk_reduction;

typedef struct {
  int abi_version;
  int lanes;
  int together; /* How many vectors it works on at once. */
  int rowwise;
  int cost; /* Rough count of instructions for each vector. */
  int kept_bytes;
  jk_int scratch_bytes;
  int passes; /* Those that reduce. */
  int input_count;
  int output_count;
  const jk_port* ports;
  int reduction_count;
  const jk_reduction* reductions;
  void (*run)(const jk_block* block);
  const jk_item_port* item_ports;
  void (*run_items)(const jk_items* items);
  int sharers;       /* How many threads one item's loops can keep busy, if they call `share`. */
  jk_int task_bytes; /* The scratch that each of those has to itself. */
} jk_kernel;
