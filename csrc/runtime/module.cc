// jaxkern._runtime: what Python needs from the runtime.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "handler.h"
#include "interpreter.h"
#include "platform.h"
#include "registry.h"

namespace py = pybind11;

namespace {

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
  module.def("memory_file", &jk::memory_file);
  module.def("is_loaded", [](const std::string& key) { return jk::find_kernel(key) != nullptr; });
  module.def("enable_huge_pages", &jk::enable_huge_pages);
  module.def("simd_targets", &jk::simd_targets);
  py::class_<jk::Interpreter>(module, "Interpreter")
      .def(py::init<const std::vector<jk::Interpreter::Text>&, std::vector<uint64_t>, int64_t, int,
                    int64_t, std::vector<int64_t>>())
      .def("run", &interpret);
}
