// Makes a split tensor around its shard: see fused_gather/_models/engine/split.py.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/SafePyObject.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/python_numbers.h>

#include "ops/nodes.h"

namespace py = pybind11;

namespace fused_gather {

// Leads from a split tensor to its shard. A model makes one for each of its calls and runs almost
// none, so only running one enters Python.
class Link final : public torch::autograd::Node {
 public:
  // `call` is a tuple of a function and its two arguments after the gradient.
  Link(const at::Tensor& shard, py::handle call)
      : Node(torch::autograd::collect_next_edges(shard)),
        call_(call.inc_ref().ptr(), getPyInterpreter()) {}

  std::string name() const override {
    return "SplitBackward (fused_gather)";
  }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override {
    if (!grads[0].defined()) {
      return {at::Tensor()};
    }
    const py::gil_scoped_acquire gil;
    const auto call = py::reinterpret_borrow<py::tuple>(call_.ptr(getPyInterpreter()));
    return {call[0](grads[0], call[1], call[2]).cast<at::Tensor>()};
  }

  c10::SafePyObject call_;
};

// Python's side. It is never released: tensors may be made while Python shuts down.
struct SplitClass {
  py::handle type, own_gradient, note_view;
};
inline SplitClass split_class;

struct AttributeNames {
  static PyObject* intern(const char* name) {
    return PyUnicode_InternFromString(name);
  }
  PyObject *shard = intern("shard"), *form = intern("form"), *dims = intern("dims"),
           *shape = intern("shape"), *grid = intern("grid"), *dtype = intern("dtype"),
           *device = intern("device"), *is_linked = intern("is_linked"), *memory = intern("memory"),
           *source = intern("source"), *spec = intern("_spec"), *local = intern("_local_tensor"),
           *mesh = intern("mesh"), *placements = intern("placements"), *dim = intern("dim"),
           *weights = intern("weights"), *reduce_op = intern("reduce_op");
};

inline const AttributeNames& attribute_names() {
  static const AttributeNames names;
  return names;
}

inline py::object owned(PyObject* object) {
  if (!object) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(object);
}

inline c10::DimVector lengths_in(py::handle tuple) {
  c10::DimVector lengths;
  for (py::handle each : py::reinterpret_borrow<py::tuple>(tuple)) {
    lengths.push_back(THPUtils_unpackLong(each.ptr()));
  }
  return lengths;
}

// A tensor with the whole's shape and no memory, as `Tensor._make_wrapper_subclass` makes them.
inline at::Tensor make_whole(const at::Tensor& shard, py::handle shape, py::handle strides) {
  c10::Storage storage(
      c10::Storage::use_byte_size_t{}, 0, at::DataPtr(nullptr, shard.device()),
      c10::GetAllocator(c10::kMeta), /*resizable=*/true);
  const c10::DispatchKeySet keys(c10::TensorOptions(shard.device()).computeDispatchKey());
  at::Tensor whole =
      at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, shard.dtype());
  if (strides.is_none()) {
    whole.unsafeGetTensorImpl()->set_sizes_contiguous(lengths_in(shape));
  } else {
    whole.unsafeGetTensorImpl()->set_sizes_and_strides(lengths_in(shape), lengths_in(strides));
  }
  storage.set_nbytes(
      at::detail::computeStorageNbytes(whole.sizes(), whole.strides(), whole.itemsize()));
  storage.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
  whole.unsafeGetTensorImpl()->set_python_dispatch(true);
  return whole;
}

inline py::object wrap_shard(py::handle shard, const py::tuple& layout, py::handle grid) {
  TORCH_CHECK_TYPE(THPVariable_Check(shard.ptr()), "a shard must be a tensor");
  const at::Tensor& piece = THPVariable_Unpack(shard.ptr());
  const py::object dims = layout[0], shape = layout[1];
  const at::Tensor whole = make_whole(piece, shape, layout[2]);
  py::object result =
      owned(THPVariable_Wrap(whole, reinterpret_cast<PyTypeObject*>(split_class.type.ptr())));
  const py::dict state = owned(PyObject_GenericGetDict(result.ptr(), nullptr));
  const AttributeNames& names = attribute_names();
  const auto set = [&](PyObject* name, py::handle value) { state[py::handle(name)] = value; };
  set(names.shard, shard);
  set(names.form, layout);
  set(names.dims, dims);
  set(names.shape, shape);
  set(names.grid, grid);
  set(names.dtype, reinterpret_cast<PyObject*>(torch::getTHPDtype(piece.scalar_type())));
  set(names.device, py::cast(piece.device()));
  if (piece.requires_grad() && c10::GradMode::is_enabled()) {
    attach(make_node<Link>(piece, py::make_tuple(split_class.own_gradient, dims, grid)), whole);
    set(names.is_linked, Py_True);
  }
  return result;
}

} // namespace fused_gather
