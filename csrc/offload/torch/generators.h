// The global random generators, as a region meets them. _torch/checkpoint.py finds them.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <string>

#include "offload/base/python_calls.h"

namespace tse::offload {

struct Generators {
  // Of those that checkpointing does not put back. Equal results mean that nobody has drawn.
  std::string states() const {
    std::string bytes;
    for (const py::handle get : getters) {
      const py::object state = get();
      if (THPVariable_Check(state.ptr())) {
        const at::Tensor& tensor = THPVariable_Unpack(state.ptr());
        bytes.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
      } else {
        bytes += py::repr(state).cast<std::string>();
      }
    }
    // Asking Python or NumPy for a state would cost a hundred times as much as reading its object.
    for (const py::handle object : objects) {
      const char* start = reinterpret_cast<const char*>(object.ptr());
      bytes.append(start + sizeof(PyObject), start + Py_TYPE(object.ptr())->tp_basicsize);
    }
    return bytes;
  }

  // A second run ends by setting the states of those that checkpointing does put back. On CUDA that
  // makes cuDNN's recurrent layers draw a new seed, so a region that stays must set them too.
  void set_as_a_second_run_would() const {
    for (const py::handle generator : restored) {
      generator.attr(interned("set_state"))(generator.attr(interned("get_state"))());
    }
  }

  py::list getters;   // Each returns a state.
  py::list objects;   // Each has its state within itself.
  py::list restored;  // An accelerator's generators.
};

}  // namespace tse::offload
