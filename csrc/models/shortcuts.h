// Runs a split model's calls that need no more than their operands' own shards. Python plans each
// kind of call once: see fused_gather/_models/rules/shortcuts.py.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/Size.h>

#include <bit>
#include <deque>
#include <unordered_map>

#include "models/split.h"

namespace py = pybind11;

namespace fused_gather {

using Key = c10::SmallVector<int64_t, 48>;

struct HashOfKey {
  size_t operator()(const Key& key) const {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)});
  }
};

// The arguments of one call: all that a plan may depend on, and the same with shards for tensors.
class Operands {
 public:
  Operands(py::handle grid, py::handle dtensor) : grid_(grid), dtensor_(dtensor) {}

  Key key;
  // What the key names by its address, which must therefore outlive it.
  c10::SmallVector<py::object, 4> named;
  bool are_plain = true, have_a_key = true;

  void add_address(py::handle object) {
    key.push_back(reinterpret_cast<intptr_t>(object.ptr()));
    named.push_back(py::reinterpret_borrow<py::object>(object));
  }

  // Null if the value needs a rule.
  py::object add(py::handle value, int depth = 0) {
    PyObject* object = value.ptr();
    key.push_back(reinterpret_cast<intptr_t>(Py_TYPE(object)));
    if (PyLong_CheckExact(object)) {
      int overflow = 0;
      key.push_back(PyLong_AsLongLongAndOverflow(object, &overflow));
      have_a_key &= !overflow;
    } else if (Py_TYPE(object) == reinterpret_cast<PyTypeObject*>(split_class.type.ptr())) {
      return add_split(value);
    } else if (THPVariable_CheckExact(object)) {
      if (!add_constant(THPVariable_Unpack(object))) {
        return {};
      }
    } else if (Py_TYPE(object) == reinterpret_cast<PyTypeObject*>(dtensor_.ptr())) {
      return add_dtensor(value);
    } else if (PyTuple_CheckExact(object) || PyList_CheckExact(object) || THPSize_Check(object)) {
      return depth < kDeepest ? add_sequence(value, depth + 1) : py::object();
    } else if (PyFloat_CheckExact(object)) {
      key.push_back(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
    } else if (PySlice_Check(object)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(object);
      for (PyObject* end : {slice->start, slice->stop, slice->step}) {
        if (end != Py_None && !PyLong_CheckExact(end)) {
          return {};
        }
        add(end);
      }
    } else if (
        object == Py_None || object == Py_Ellipsis || PyBool_Check(object) ||
        THPDtype_Check(object) || THPMemoryFormat_Check(object)) {
      key.push_back(reinterpret_cast<intptr_t>(object));
    } else if (PyUnicode_CheckExact(object)) {
      add_address(value);
    } else if (THPDevice_Check(object)) {
      have_a_key = false;
    } else {
      return {};
    }
    return py::reinterpret_borrow<py::object>(value);
  }

  py::object add_keywords(py::handle keywords) {
    py::dict pieces;
    for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(keywords)) {
      add_address(name);
      const py::object piece = add(value);
      if (!piece) {
        return {};
      }
      pieces[name] = piece;
    }
    return py::object(pieces);
  }

 private:
  static constexpr int kDeepest = 3;

  static py::object get(py::handle object, PyObject* name) {
    return owned(PyObject_GetAttr(object.ptr(), name));
  }

  static bool is_learned(const at::Tensor& tensor) {
    return c10::GradMode::is_enabled() && tensor.requires_grad();
  }

  void add_shape(const at::Tensor& tensor) {
    key.push_back(tensor.dim());
    key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
    key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  }

  // Any other tensor's gradient may have to be summed over the ranks.
  bool add_constant(const at::Tensor& tensor) {
    if (is_learned(tensor) || tensor.layout() != at::kStrided || tensor.is_nested() ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
      return false;
    }
    add_shape(tensor);
    return true;
  }

  py::object add_split(py::handle tensor) {
    const AttributeNames& names = attribute_names();
    const at::Tensor& whole = THPVariable_Unpack(tensor.ptr());
    const py::object memory = get(tensor, names.memory);
    const bool is_copy = !memory.is_none() && !get(memory, names.source).is_none();
    const bool is_ready = !is_learned(whole) || get(tensor, names.is_linked).ptr() == Py_True;
    if (is_copy || !is_ready || !get(tensor, names.grid).is(grid_)) {
      return {};
    }
    are_plain = false;
    add_shape(whole);
    for (py::handle dim : py::tuple(get(tensor, names.dims))) {
      key.push_back(dim.is_none() ? -1 : PyLong_AsLong(dim.ptr()));
    }
    return get(tensor, names.shard);
  }

  py::object add_dtensor(py::handle tensor) {
    const AttributeNames& names = attribute_names();
    if (!add_constant(THPVariable_Unpack(tensor.ptr()))) {
      return {};
    }
    are_plain = false;
    const py::object spec = get(tensor, names.spec);
    if (!get(spec, names.mesh).equal(get(grid_, names.weights))) {
      return {};
    }
    for (py::handle placement : py::tuple(get(spec, names.placements))) {
      key.push_back(reinterpret_cast<intptr_t>(Py_TYPE(placement.ptr())));
      if (_PyType_Lookup(Py_TYPE(placement.ptr()), names.reduce_op)) {
        return {};
      }
      if (_PyType_Lookup(Py_TYPE(placement.ptr()), names.dim)) {
        key.push_back(get(placement, names.dim).cast<int64_t>());
      }
    }
    py::object local = get(tensor, names.local);
    return THPVariable_CheckExact(local.ptr()) ? local : py::object();
  }

  py::object add_sequence(py::handle sequence, int depth) {
    const bool is_list = PyList_Check(sequence.ptr());
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence.ptr());
    py::object pieces = owned(is_list ? PyList_New(count) : PyTuple_New(count));
    key.push_back(count);
    for (Py_ssize_t at = 0; at < count; ++at) {
      py::object piece = add(PySequence_Fast_GET_ITEM(sequence.ptr(), at), depth);
      if (!piece) {
        return {};
      }
      PySequence_Fast_ITEMS(pieces.ptr())[at] = piece.release().ptr();
    }
    return pieces;
  }

  py::handle grid_, dtensor_;
};

class Shortcuts {
 public:
  // `planners` has a function for each function that may have a shortcut. Those in `dividing` also
  // ask it if all operands are plain.
  Shortcuts(py::dict planners, py::frozenset dividing, py::object dtensor)
      : planners_(std::move(planners)),
        dividing_(std::move(dividing)),
        dtensor_(std::move(dtensor)) {}

  // Returns `missing` if the call needs its rule.
  py::object call(
      py::handle grid,
      py::handle function,
      const py::tuple& args,
      py::handle kwargs, // null if there are none
      const py::object& missing) {
    // Within an autograd function, the scope notes each operand.
    if (!c10::AutogradState::get_tls_state().get_fw_grad_mode() &&
        !c10::InferenceMode::is_enabled()) {
      return missing;
    }
    Operands operands(grid, dtensor_);
    const py::object pieces = operands.add(args);
    const py::object options = pieces && kwargs ? operands.add_keywords(kwargs) : py::object();
    if (!pieces || (kwargs && !options)) {
      return missing;
    }
    if (operands.are_plain && !dividing_.contains(function)) {
      return owned(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()));
    }
    if (!operands.have_a_key || !planners_.contains(function)) {
      return missing;
    }
    const py::object found = find(operands, grid, function, args, kwargs);
    if (found.is_none()) {
      return missing;
    }
    const py::tuple plan = found;
    py::object result = owned(PyObject_Call(plan[0].ptr(), pieces.ptr(), options.ptr()));
    if (result.ptr() == Py_NotImplemented) {
      return missing;
    }
    if (!args.empty() && py::type::handle_of(args[0]).is(split_class.type) &&
        result.ptr() == PyTuple_GET_ITEM(pieces.ptr(), 0) && !plan[2].cast<bool>()) {
      return args[0]; // as from a cast to its own dtype
    }
    if (plan[1].is_none()) {
      return result;
    }
    result = wrap_shard(result, plan[1], grid);
    return plan[2].cast<bool>() ? split_class.note_view(args[0], result) : result;
  }

 private:
  struct Known {
    py::object plan;
    c10::SmallVector<py::object, 4> named;
  };
  // A model's blocks repeat a few calls, and so new lengths need keep no memory.
  static constexpr size_t kMostPlans = 512;

  py::object find(
      Operands& operands,
      py::handle grid,
      py::handle function,
      py::handle args,
      py::handle kwargs) {
    operands.add_address(function);
    operands.key.push_back(c10::GradMode::is_enabled());
    if (const auto known = plans_.find(operands.key); known != plans_.end()) {
      return known->second.plan;
    }
    py::object plan = planners_[function](
        grid, function, args, kwargs ? py::reinterpret_borrow<py::dict>(kwargs) : py::dict());
    if (plans_.try_emplace(operands.key, Known{plan, std::move(operands.named)}).second) {
      order_.push_back(std::move(operands.key));
    }
    if (order_.size() > kMostPlans) {
      // Releasing a plan may run Python, and so another thread.
      const auto oldest = plans_.extract(order_.front());
      order_.pop_front();
    }
    return plan;
  }

  py::dict planners_;
  py::frozenset dividing_;
  py::object dtensor_;
  std::unordered_map<Key, Known, HashOfKey> plans_;
  std::deque<Key> order_;
};

// `Shortcuts::call` as a function of Python's. Through pybind11 it would take twice as long.
inline py::object make_shortcuts(py::dict planners, py::frozenset dividing, py::object dtensor) {
  static constexpr auto call = [](PyObject* self, PyObject* const* given,
                                  Py_ssize_t count) -> PyObject* {
    HANDLE_TH_ERRORS
    TORCH_INTERNAL_ASSERT(count == 5);
    auto* shortcuts = static_cast<Shortcuts*>(PyCapsule_GetPointer(self, nullptr));
    const auto args = py::reinterpret_borrow<py::object>(given[2]);
    PyObject* kwargs = given[3] == Py_None || !PyDict_GET_SIZE(given[3]) ? nullptr : given[3];
    return shortcuts
        ->call(given[0], given[1], args, kwargs, py::reinterpret_borrow<py::object>(given[4]))
        .release()
        .ptr();
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef method = {
      "by_shortcut", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(+call)), METH_FASTCALL,
      nullptr};
  const py::capsule shortcuts(
      new Shortcuts(std::move(planners), std::move(dividing), std::move(dtensor)),
      [](void* each) { delete static_cast<Shortcuts*>(each); });
  return owned(PyCFunction_New(&method, shortcuts.ptr()));
}

inline py::handle innermost_mode() {
  using Modes = at::impl::PythonTorchFunctionTLS;
  const int64_t count = Modes::stack_len();
  return count ? Modes::get_stack_at(count - 1)->ptr(getPyInterpreter()) : Py_None;
}

} // namespace fused_gather
