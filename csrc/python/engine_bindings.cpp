// The offloading engine, as Python sees it. torch_storage_ext/_C.pyi describes each name.
#include "bindings.h"
#include "convert.h"
#include "offload/base/python_calls.h"
#include "offload/engine/engine.h"
#include "offload/torch/originals.h"

namespace tse::python {
namespace {

using offload::Engine;
using offload::Packed;

py::object pack_hook(std::shared_ptr<Engine> engine) {
  return offload::make_callable([engine](c10::ArrayRef<PyObject*> arguments) {
    TORCH_CHECK_TYPE(arguments.size() == 1, "a pack hook takes one tensor");
    to_tensor(arguments[0], "tensor");
    return Packed::to_python(engine->pack(THPVariable_Unpack(arguments[0])));
  });
}

PyObject* py_keep_hook(PyObject* const* args) {
  to_tensor(args[0], "tensor");
  offload::wrap_readers_of_saved_tensors();
  const at::Tensor& tensor = THPVariable_Unpack(args[0]);
  auto packed =
      std::make_unique<Packed>(tensor, compat::is_saved_by_its_maker(tensor), Packed::Listings());
  return Packed::to_python(std::move(packed)).release().ptr();
}

PyObject* py_unpack_hook(PyObject* const* args) {
  return THPVariable_Wrap(Engine::unpack(Packed::from_python(args[0])));
}

py::list steps(Engine& engine, bool fullest) {
  py::list steps;
  for (const auto& mover : engine.movers.all()) {
    if (const auto step = fullest ? mover->journal->fullest_step() : mover->journal->last_step()) {
      steps.append(offload::describe_step(mover->ledger->device, *step));
    }
  }
  return steps;
}

}  // namespace

void add_engine(PyObject* module) {
  auto scope = py::reinterpret_borrow<py::module_>(module);
  py::class_<Engine, std::shared_ptr<Engine>>(scope, "Engine", py::module_local())
      .def(py::init<py::object>())
      .def("is_open", &Engine::is_open)
      .def("is_entered", &Engine::is_entered)
      .def("synchronize", &Engine::synchronize)
      .def("manage", &Engine::manage)
      .def("steps", &steps)
      .def("pack_hook", &pack_hook);
  add_functions(
      module,
      {
          {"keep_hook", {"tensor"}, 1, py_keep_hook},
          {"unpack_hook", {"packed"}, 1, py_unpack_hook},
      });
}

}  // namespace tse::python
