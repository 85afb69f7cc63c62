// The Python module. Importing it registers the ops.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "models/shortcuts.h"
#include "ops/autograd.h"
#include "ops/local.h"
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
py::handle python_gradient;
py::handle python_tangent;
py::handle python_watch_group;
py::handle python_watch_graphs;

py::object to_python(c10::ArrayRef<c10::IValue> values);

py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) {
    return py::cast(value.toTensor());
  }
  if (value.isNone()) {
    return py::none();
  }
  if (value.isString()) {
    return py::cast(value.toStringRef());
  }
  if (value.isBool()) {
    return py::cast(value.toBool());
  }
  return value.isList() ? to_python(value.toListRef()) : py::cast(value.toSymInt());
}

py::object to_python(c10::ArrayRef<c10::IValue> values) {
  py::list items;
  for (const c10::IValue& value : values) {
    items.append(to_python(value));
  }
  return py::object(items);
}

at::Tensor gradient(
    const std::string& op,
    const at::Tensor& grad,
    Derivatives::Arguments arguments,
    c10::SymIntArrayRef input_shape) {
  const py::gil_scoped_acquire gil;
  return python_gradient(op, grad, to_python(arguments), input_shape.vec()).cast<at::Tensor>();
}

at::Tensor tangent(
    const std::string& op, const at::Tensor& of_input, Derivatives::Arguments arguments) {
  const py::gil_scoped_acquire gil;
  return python_tangent(op, of_input, to_python(arguments)).cast<at::Tensor>();
}

std::optional<int64_t> plain_int(py::handle value) {
  int overflow = !PyLong_CheckExact(value.ptr());
  const int64_t result = overflow ? 0 : PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  return overflow ? std::nullopt : std::optional(result);
}

// Calls the dispatcher as torch's own bindings do, since torch.ops would add a sixth to a small
// call. Returns nothing for arguments that need converting, or a __torch_function__.
std::optional<at::Tensor> gather_unpad_if_plain(
    py::handle shard, py::handle dim, py::handle size, std::string group_name) {
  static const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("fused_gather::gather_unpad", "");
  const std::optional<int64_t> plain_dim = plain_int(dim), plain_size = plain_int(size);
  if (!plain_dim || !plain_size || !THPVariable_CheckExact(shard.ptr()) ||
      at::impl::torch_function_mode_enabled()) {
    return std::nullopt;
  }
  c10::Stack stack = {
      THPVariable_Unpack(shard.ptr()), *plain_dim, *plain_size, std::move(group_name)};
  const py::gil_scoped_release released;
  op.callBoxed(stack);
  return std::move(stack.back()).toTensor();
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
  m.def("set_derivatives", [](py::object on_gradient, py::object on_tangent) {
    python_gradient = on_gradient.release();
    python_tangent = on_tangent.release();
    derivatives = {gradient, tangent};
  });
  m.def("set_hooks", [](py::object on_new_group, py::object on_gpu_call) {
    python_watch_group = on_new_group.release();
    python_watch_graphs = on_gpu_call.release();
    direct::hooks = {check_interrupt, watch_group};
  });
  m.def("gather_unpad_if_plain", torch::wrap_pybind_function(gather_unpad_if_plain));
  m.def("set_split_class", [](py::object type, py::object own_gradient, py::object note_view) {
    split_class = {type.release(), own_gradient.release(), note_view.release()};
  });
  m.def("wrap_shard", torch::wrap_pybind_function(wrap_shard));
  m.def("make_shortcuts", make_shortcuts);
  m.def("innermost_mode", innermost_mode);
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

  m.def("enter_call", blocking(enter_call));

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
