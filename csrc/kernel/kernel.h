// The one header that generated code includes, besides items.h, group.h and math.h.
#pragma once

#include "row.h"

// Dropping the flags that cause these is not enough, as a wrapper script may add them again.
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "jaxkern needs IEEE arithmetic: take -ffast-math and its parts out of CXX"
#endif

// An index that all lanes share is computed as a scalar, which leaves its vector unused.
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define JK_EXPORT extern "C" __attribute__((visibility("default")))
