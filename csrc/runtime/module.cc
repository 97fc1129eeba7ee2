// jaxkern._runtime: what Python needs from the runtime.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "handler.h"
#include "interpreter.h"
#include "memory.h"
#include "registry.h"

namespace py = pybind11;

namespace {

// The instruction sets that this CPU runs, best first.
py::tuple simd_targets() {
#if defined(__x86_64__)
  // Clang 14's __builtin_cpu_supports does not know F16C.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2 && avx512) return py::make_tuple("avx512", "avx2", "sse2");
  if (avx2) return py::make_tuple("avx2", "sse2");
  return py::make_tuple("sse2");
#elif defined(__aarch64__)
  return py::make_tuple("neon");
#else
  return py::make_tuple("generic");
#endif
}

void interpret(const jk::Interpreter& self, const std::vector<py::buffer>& arrays, bool backwards) {
  std::vector<py::buffer_info> views;
  std::vector<jk::Interpreter::Memory> arguments;
  for (const py::buffer& array : arrays) {
    const py::buffer_info& view = views.emplace_back(array.request());
    arguments.push_back({static_cast<char*>(view.ptr), view.size * view.itemsize, !view.readonly});
  }
  const py::gil_scoped_release released;
  self.run(arguments, backwards);
}

}  // namespace

// The registry has its own lock, and the only other state is atomic or belongs to one thread.
PYBIND11_MODULE(_runtime, module, py::mod_gil_not_used()) {
  module.attr("ffi_version") = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handler", [] { return py::capsule(reinterpret_cast<void*>(&jaxkern_handler)); });
  module.def("load_kernel", &jk::load_kernel);
  module.def("load_copy", &jk::load_copy);
  module.def("is_loaded", [](const std::string& key) { return jk::find_kernel(key) != nullptr; });
  module.def("enable_huge_pages", &jk::enable_huge_pages);
  module.def("simd_targets", &simd_targets);
  py::class_<jk::Interpreter>(module, "Interpreter")
      .def(py::init<const std::vector<jk::Interpreter::Text>&, std::vector<uint64_t>, int64_t, int,
                    int64_t, std::vector<int64_t>>())
      .def("run", &interpret);
}
