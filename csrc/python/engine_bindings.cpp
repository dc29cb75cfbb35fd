// The offloading engine, as Python sees it. torch_storage_ext/_C.pyi describes each name.
#include "bindings.h"
#include "convert.h"
#include "offload/base/python_calls.h"
#include "offload/engine/engine.h"
#include "offload/torch/nodes.h"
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

// The arena is what sees the CPU's peaks, so it serves for as long as this lives.
struct PeakWatch {
  PeakWatch(Engine& engine, c10::Device device)
      : mover(engine.movers.of(device)), lease(device.is_cpu() ? engine.lease_arena() : nullptr) {
    read();
  }

  std::optional<std::array<size_t, 3>> read() const {
    if (!mover) {
      return std::nullopt;
    }
    const plan::Peak peak = mover->take_outer_peak();
    const auto& step = mover->journal->last_step();
    return {{peak.certain_bytes, peak.nbytes, step && step->terms ? step->terms->limit_bytes : 0}};
  }

  const std::shared_ptr<offload::Mover> mover;
  const std::shared_ptr<void> lease;
};

std::shared_ptr<offload::Journal> budgets_journal(c10::Device device) {
  const auto engine = std::static_pointer_cast<Engine>(offload::innermost_listener());
  const auto mover = engine ? engine->movers.existing(device) : nullptr;
  return mover ? mover->journal : nullptr;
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
  py::class_<PeakWatch>(scope, "PeakWatch", py::module_local())
      .def(py::init<Engine&, c10::Device>())
      .def("read", &PeakWatch::read);
  scope.def("note_chunked_loss", [](c10::Device device, double growth, size_t sum_bytes) {
    if (const auto journal = budgets_journal(device)) {
      journal->note_chunked_loss(growth, sum_bytes);
    }
  });
  scope.def("note_chunked_mlp", [](c10::Device device) {
    if (const auto journal = budgets_journal(device)) {
      journal->note_chunked_mlp();
    }
  });
  add_functions(
      module,
      {
          {"keep_hook", {"tensor"}, 1, py_keep_hook},
          {"unpack_hook", {"packed"}, 1, py_unpack_hook},
      });
}

}  // namespace tse::python
