#include "attributes.h"

#include <structmember.h>
#include <torch/csrc/utils/object_ptr.h>

#include <algorithm>

#include "../storage.h"
#include "../torch_compat.h"
#include "convert.h"

namespace tse::python {
namespace {

// A name is an interned string or a slot's definition, so equal names have equal addresses.
using Attribute = std::pair<const void*, PyObject*>;
using Attributes = c10::SmallVector<Attribute, 8>;

void add_items(PyObject* dict, Attributes& found) {
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &name, &value);) {
    found.emplace_back(name, value);
  }
}

void add_attributes(PyObject* object, Attributes& found) {
  auto* type = Py_TYPE(object);
  if (type->tp_dictoffset != 0) {
    THPObjectPtr dict(checked(PyObject_GenericGetDict(object, nullptr)));
    add_items(dict.get(), found);
  }
  for (; PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE); type = type->tp_base) {
    for (const auto* slot = type->tp_members; slot != nullptr && slot->name != nullptr; ++slot) {
      if (slot->type != T_OBJECT_EX) {
        continue;
      }
      if (auto* value =
              *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + slot->offset)) {
        found.emplace_back(slot, value);
      }
    }
  }
}

void add_contents(PyObject* holder, Attributes& found) {
  if (PyDict_Check(holder)) {
    add_items(holder, found);
  } else if (is_sequence(holder)) {
    for (PyObject* item : items_of(holder)) {
      found.emplace_back(nullptr, item);
    }
  } else if (!PyType_Check(holder) && !PyModule_Check(holder)) {
    add_attributes(holder, found);
  }
}

int64_t size_for_ranking(PyObject* tensor) {
  const auto& impl = to_tensor(tensor, "tensor");
  // Reading a symbolic size would add a guard, and one that Python computes would cost a call. Such
  // a tensor is taken to be the largest.
  return impl.has_symbolic_sizes_strides() || compat::has_python_sizes(impl)
             ? std::numeric_limits<int64_t>::max()
             : impl.numel();
}

}  // namespace

c10::SmallVector<PyObject*, 4> held_tensors(PyObject* wrapper) {
  c10::SmallVector<PyObject*, 4> tensors;
  const auto add_tensors = [&](const Attributes& attributes) {
    for (const auto& [name, value] : attributes) {
      if (is_tensor(value) && value != wrapper) {
        tensors.push_back(value);
      }
    }
  };
  Attributes attributes;
  add_attributes(wrapper, attributes);
  add_tensors(attributes);
  if (tensors.empty()) {
    Attributes contents;
    for (const auto& [name, value] : attributes) {
      add_contents(value, contents);
    }
    add_tensors(contents);
  }
  return tensors;
}

PyObject* payload_of(PyObject* wrapper) {
  const auto& impl = to_tensor(wrapper, "wrapper");
  if (!is_dataless_subclass(impl) || compat::is_tracing_tensor(wrapper)) {
    return nullptr;
  }
  const auto tensors = held_tensors(wrapper);
  const auto largest = std::max_element(tensors.begin(), tensors.end(), [](auto* a, auto* b) {
    return size_for_ranking(a) < size_for_ranking(b);
  });
  return largest == tensors.end() ? nullptr : *largest;
}

bool has_attributes_of(PyObject* copy, PyObject* original) {
  Attributes copied;
  Attributes originals;
  add_attributes(copy, copied);
  add_attributes(original, originals);
  return std::all_of(copied.begin(), copied.end(), [&](const Attribute& attribute) {
    return std::find(originals.begin(), originals.end(), attribute) != originals.end();
  });
}

}  // namespace tse::python
