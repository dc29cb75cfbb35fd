// The `with` blocks of the offloader and the budget. torch_storage_ext/_C.pyi describes each name.
//
// Note [Blocks open and close in C++]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Ctrl-C can land between any two lines of Python, so an `__enter__` or `__exit__` that is written
// in Python may be left half done, with its hooks set on the thread for good. It cannot land inside
// a native call, nor between that call and the body of a `with` statement.
#include "bindings.h"
#include "finalizer.h"
#include "offload/base/python_calls.h"
#include "offload/engine/engine.h"
#include "offload/torch/hooks.h"

namespace tse::python {
namespace {

using offload::interned;

// Null for hooks that need no engine.
std::shared_ptr<offload::Engine> engine_of(py::handle hooks) {
  const py::object engine = hooks.attr(interned("_engine"));
  return engine.is_none() ? nullptr : engine.cast<std::shared_ptr<offload::Engine>>();
}

THPObjectPtr announce_change(py::handle hooks) {
  const py::object callback = hooks.attr(interned("_on_open_or_close"));
  return callback.is_none() ? THPObjectPtr() : call_despite_interrupts(callback.ptr());
}

void raise_if_set(const THPObjectPtr& interrupt) {
  if (interrupt) {
    PyErr_SetObject(
        reinterpret_cast<PyObject*>(Py_TYPE(interrupt.get())),
        const_cast<PyObject*>(interrupt.get()));
    throw py::error_already_set();
  }
}

void exit_block(py::handle hooks) {
  const auto engine = engine_of(hooks);
  const size_t saves = engine ? engine->exit() : 0;
  compat::remove_saved_tensors_hooks(py::object(hooks.attr(interned("pack_hook"))).ptr());
  const auto interrupt = announce_change(hooks);
  if (engine) {
    engine->after_exit(saves);
  }
  raise_if_set(interrupt);
}

void enter_block(py::handle hooks) {
  const auto engine = engine_of(hooks);
  const py::object pack_hook = hooks.attr(interned("pack_hook"));
  compat::push_saved_tensors_hooks(pack_hook, hooks.attr(interned("unpack_hook")));
  try {
    if (engine) {
      engine->enter();
    }
  } catch (...) {
    compat::remove_saved_tensors_hooks(pack_hook.ptr());
    throw;
  }
  if (const auto interrupt = announce_change(hooks)) {
    exit_block(hooks);
    raise_if_set(interrupt);
  }
}

struct Pause {
  std::shared_ptr<offload::Engine> engine;
};

// Any context manager's block, which may be opened and closed from different functions.
struct Block {
  py::object manager;
  bool is_open = false;

  void open() {
    if (!is_open) {
      manager.attr(interned("__enter__"))();
      is_open = true;
    }
  }
  void close() {
    if (std::exchange(is_open, false)) {
      manager.attr(interned("__exit__"))(py::none(), py::none(), py::none());
    }
  }
};

}  // namespace

void add_blocks(PyObject* module) {
  const auto scope = py::reinterpret_borrow<py::module_>(module);
  scope.attr("enter_block") = offload::make_method([](auto arguments) {
    enter_block(arguments.at(0));
    return py::reinterpret_borrow<py::object>(arguments[0]);
  });
  scope.attr("exit_block") = offload::make_method([](auto arguments) {
    exit_block(arguments.at(0));
    return py::none();
  });
  py::class_<Pause>(scope, "Pause", py::module_local())
      .def(py::init<std::shared_ptr<offload::Engine>>())
      .def("__enter__", [](Pause& pause) { pause.engine->pause(); })
      .def("__exit__", [](Pause& pause, const py::args&) { pause.engine->resume(); });
  py::class_<Block>(scope, "Block", py::module_local())
      .def(py::init<py::object>())
      .def("open", &Block::open)
      .def("close", &Block::close)
      .def("__enter__", &Block::open)
      .def("__exit__", [](Block& block, const py::args&) { block.close(); });
}

}  // namespace tse::python
