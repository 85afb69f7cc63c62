// The Python module. Importing it registers the ops.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/autograd.h"
#include "plan/staging.h"
#include "row_copy/launch.h"
#include "row_copy/leaves.h"
#include "transport/direct/connection.h"
#include "transport/gil.h"
#include "transport/group_state.h"
#include "transport/settings.h"
#include "transport/staged/capture.h"
#include "transport/transport.h"

namespace py = pybind11;

namespace fused_gather {
namespace {

// Python's side of the hooks below. They are never released: ops may run while Python shuts down.
py::handle python_differentiate;
py::handle python_watch_group;
py::handle python_watch_graphs;

py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) {
    return py::cast(value.toTensor());
  }
  if (value.isString()) {
    return py::cast(value.toStringRef());
  }
  if (value.isBool()) {
    return py::cast(value.toBool());
  }
  if (value.isList()) {
    py::list items;
    for (const c10::IValue& item : value.toListRef()) {
      items.append(to_python(item));
    }
    return py::object(items);
  }
  return py::cast(value.toSymInt());
}

at::Tensor differentiate_in_python(
    const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, at::Tensor result) {
  const py::gil_scoped_acquire gil;
  py::list values;
  for (const c10::IValue& argument : arguments) {
    values.append(to_python(argument));
  }
  const c10::OperatorName& name = op.operator_name();
  return python_differentiate(name.name, name.overload_name, values, std::move(result))
      .cast<at::Tensor>();
}

void check_interrupt() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    throw py::error_already_set();
  }
}

void watch_group(const std::string& name, const void* group, bool is_on_gpu) {
  const py::gil_scoped_acquire gil;
  if (is_on_gpu) {
    python_watch_graphs();
  }
  python_watch_group(
      name, py::cpp_function([group] { GroupState::release(group); }),
      py::cpp_function(
          [group] { return GroupState::close_ledgers(group); },
          py::call_guard<py::gil_scoped_release>()));
}

void call_without_gil(c10::function_ref<void()> function) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() && PyGILState_Check()) {
    released.emplace();
  }
  function();
}

// Raises torch's errors as their own Python types, and lets other threads run meanwhile.
template <typename Function>
auto blocking(Function function) {
  return torch::wrap_pybind_function_no_gil(function);
}

} // namespace

PYBIND11_MODULE(_C, m) {
  without_gil = call_without_gil;
  m.def("set_hooks", [](py::object on_derivative, py::object on_new_group, py::object on_gpu_call) {
    python_differentiate = on_derivative.release();
    python_watch_group = on_new_group.release();
    python_watch_graphs = on_gpu_call.release();
    differentiate = differentiate_in_python;
    direct::hooks = {check_interrupt, watch_group};
  });
  m.def("transport_setting", torch::wrap_pybind_function(transport_setting));
  m.def("check_setting", torch::wrap_pybind_function(check_setting));
  m.def("member_of", blocking([](std::string_view name) {
          const Member member = Group(name).member;
          return std::pair(member.rank, member.num_ranks);
        }));
  m.def("defers", blocking([](std::string_view name, at::Device device) {
          const Group group(name);
          return route(group, device)->defers();
        }));
  m.def("compare_settings", blocking([](std::string_view name, at::Device device) {
          compare_settings(Group(name), device.type());
        }));
  m.def(
      "is_plain_collective",
      torch::wrap_pybind_function([](at::Device device, at::ScalarType dtype,
                                     std::optional<std::string> name, std::string_view op,
                                     bool is_ragged, bool is_packaged) {
        return is_plain_collective({device.type(), dtype, op, is_ragged, is_packaged}, name);
      }),
      py::arg("device"), py::arg("dtype"), py::arg("group_name") = py::none(),
      py::arg("op") = "sum", py::arg("is_ragged") = false, py::arg("is_packaged") = false);
  m.def("check_rows", blocking([](int64_t rows, int64_t size, std::string_view name) {
          const Member member = Group(name).member;
          check_expected_rows(rows, make_layout({size}, 1, 0, {}, member.num_ranks), member.rank);
        }));

  using staged::Capture;
  py::class_<Capture, std::shared_ptr<Capture>>(m, "Capture", py::module_local())
      .def_static("begin", Capture::begin, py::arg("keeps_open_one"))
      .def_static("end", Capture::end)
      .def("note_replay", blocking([](const Capture& capture) { capture.note_replay(); }));

  m.def("serves_only_gpus", blocking([](std::string_view name) {
          const Group group(name);
          return group.backend(at::kCUDA) && !group.backend(at::kCPU);
        }));
  m.def("pack_leaves", blocking(pack_leaves));
  m.def("unpack_leaves", blocking(unpack_leaves));

  m.attr("slot_align_bytes") = kSlotAlignBytes;
  py::class_<TracedStaging>(m, "Staging", py::module_local())
      .def(
          py::init(
              torch::wrap_pybind_function([](const std::vector<c10::SymInt>& shape, int64_t dim,
                                             int64_t item_bytes, int64_t num_ranks) {
                return trace_staging(shape, dim, item_bytes, num_ranks);
              })))
      .def_readonly("slot_numel", &TracedStaging::slot_numel)
      .def_readonly("slot_rows", &TracedStaging::slot_rows)
      .def_readonly("is_unpadded", &TracedStaging::is_unpadded)
      .def_readonly("gathers_in_place", &TracedStaging::gathers_in_place);

  m.def("explain_missing_kernel", [](std::string why) {
    kernel_status().why_missing = std::move(why);
  });
  m.def("force_kernel", [](std::optional<int> kind) { kernel_status().forced_kind = kind; });
  m.def("pretend_kernel_is_missing_on_cpu", [](bool on) {
    kernel_status().pretend_missing_on_cpu = on;
  });
  m.attr("cuda_architectures") = cuda_architectures();
}

} // namespace fused_gather
