// The Python module. Importing it registers the ops.
#include <pybind11/pybind11.h>

#include "collectives.h"
#include "direct/connection.h"
#include "settings.h"

namespace py = pybind11;

namespace fused_gather {
namespace {

void check_interrupt() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    throw py::error_already_set();
  }
}

// c10d has no hook for a group's end, but its Python object lives exactly as long.
void watch_group(const std::string& name, const void* group) {
  const py::gil_scoped_acquire gil;
  const py::object finalizer = py::module_::import("weakref").attr("finalize")(
      py::module_::import("torch._C._distributed_c10d").attr("_resolve_process_group")(name),
      py::cpp_function([group] { direct::Connection::release(group); }));
  // A user's own exit handler may still run a collective.
  finalizer.attr("atexit") = false;
}

} // namespace

PYBIND11_MODULE(_C, m) {
  direct::hooks = {check_interrupt, watch_group};
  m.def("transport_setting", transport_setting);
  m.def("check_setting", check_setting);
  m.def("is_direct", is_direct, py::call_guard<py::gil_scoped_release>());
#ifdef FUSED_GATHER_CUDA
  m.attr("cuda_architectures") = FUSED_GATHER_CUDA_ARCHITECTURES;
#else
  m.attr("cuda_architectures") = "";
#endif
}

} // namespace fused_gather
