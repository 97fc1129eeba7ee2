// The one XLA FFI handler, which runs every kernel.
//
// Attributes: `key` finds the kernel, `name` is for messages, `shape` is the domain and `axes` are
// its row axes. Every buffer has the domain's rank, with size 1 where it is broadcast or summed.
// If the key ends in "+ballast", the last operand is ignored: jaxkern/cpu/dispatch.py says why.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* jaxkern_handler(XLA_FFI_CallFrame* frame);
