// AOTInductor's runner keeps Python's lock (the GIL) while it calls our ops. gloo's threads need it
// to let go of a tensor that Python has seen, so a wait for them would never end.
#pragma once

#include <c10/util/FunctionRef.h>

namespace fused_gather {

// Runs a function with the GIL released. The Python module sets it.
inline void (*without_gil)(c10::function_ref<void()>) = nullptr;

} // namespace fused_gather
