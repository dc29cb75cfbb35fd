// The offloading engine, as Python sees it. torch_storage_ext/_C.pyi describes each name.
#include <torch/csrc/DynamicTypes.h>

#include "bindings.h"
#include "convert.h"
#include "offload/base/python_calls.h"
#include "offload/engine/engine.h"

namespace tse::python {
namespace {

using offload::Engine;
using offload::Packed;

py::object pack_hook(std::shared_ptr<Engine> engine) {
  return offload::make_callable([engine](c10::ArrayRef<PyObject*> arguments) {
    TORCH_CHECK_TYPE(arguments.size() == 1, "a pack hook takes one tensor");
    to_tensor(arguments[0], "tensor");
    return Packed::to_python(engine->pack(arguments[0]));
  });
}

PyObject* py_keep_hook(PyObject* const* args) {
  to_tensor(args[0], "tensor");
  offload::wrap_readers_of_saved_tensors();
  const at::Tensor& tensor = THPVariable_Unpack(args[0]);
  std::unique_ptr<Packed> packed(
      new Packed{{tensor, compat::is_saved_by_its_maker(tensor), {}}, {}, nullptr, nullptr});
  return Packed::to_python(std::move(packed)).release().ptr();
}

PyObject* py_unpack_hook(PyObject* const* args) {
  return THPVariable_Wrap(Engine::unpack(Packed::from_python(args[0])));
}

py::tuple describe(const offload::SavedStorage& saved) {
  return py::make_tuple(
      saved.number,
      saved.nbytes,
      py::tuple(py::cast(std::vector(saved.shape.begin(), saved.shape.end()))),
      py::handle(reinterpret_cast<PyObject*>(torch::getTHPDtype(saved.dtype))),
      offload::Stats::name_of(saved.reason),
      saved.maker ? saved.maker : "",
      saved.reader ? saved.reader : "",
      saved.reader_number,
      size_t(saved.fate),
      saved.let_go_at);
}

py::tuple describe(const offload::Interval& interval) {
  return py::make_tuple(
      interval.end_seconds,
      size_t(interval.phase),
      interval.number,
      interval.peak_bytes,
      interval.saved_bytes,
      interval.freed_bytes,
      interval.held_bytes);
}

// The fields of `DeviceStep` in offload/_facts.py.
py::dict describe(c10::Device device, const offload::StepFacts& step) {
  using namespace py::literals;
  py::list storages, timeline;
  for (const auto& saved : step.storages) {
    storages.append(describe(*saved));
  }
  for (const auto& interval : step.timeline) {
    timeline.append(describe(interval));
  }
  return py::dict(
      "device"_a = device,
      "peak_is_exact"_a = step.usage.certain_peak_bytes >= step.peak.peak_bytes,
      "plain_peak_bytes"_a = step.usage.plain_peak_bytes,
      "state_bytes"_a = step.state_bytes,
      "peak"_a = describe(step.peak),
      "peak_op"_a = step.peak_op,
      "bytes_by_fate"_a = step.bytes_by_fate,
      "count"_a = step.count,
      "small_count"_a = step.small_count,
      "small_bytes"_a = step.small_bytes,
      "failed_write_bytes"_a = step.failed_write_bytes,
      "storages"_a = storages,
      "timeline"_a = timeline,
      "uses_checkpointing"_a = step.uses_checkpointing,
      "disk_seconds"_a = step.disk_seconds,
      "replay_seconds"_a = step.replay_seconds,
      "timed_every_copy"_a = step.waits && step.waits->is_complete,
      "copy_seconds"_a = offload::make_callable([waits = step.waits](auto /*arguments*/) {
        return py::cast(waits ? waits->seconds() : std::nullopt);
      }));
}

py::list last_steps(Engine& engine) {
  py::list steps;
  for (const auto& lane : engine.live_lanes()) {
    if (const auto step = lane->ledger->journal->last_step) {
      steps.append(describe(lane->ledger->device, *step));
    }
  }
  return steps;
}

}  // namespace

void add_engine(PyObject* module) {
  const auto scope = py::reinterpret_borrow<py::module_>(module);
  py::class_<Engine, std::shared_ptr<Engine>>(scope, "Engine", py::module_local())
      .def(py::init<py::object>())
      .def("is_open", &Engine::is_open)
      .def("is_entered", &Engine::is_entered)
      .def("synchronize", &Engine::synchronize)
      .def("last_steps", &last_steps)
      .def("pack_hook", &pack_hook);
  add_functions(
      module,
      {
          {"keep_hook", {"tensor"}, 1, py_keep_hook},
          {"unpack_hook", {"packed"}, 1, py_unpack_hook},
      });
}

}  // namespace tse::python
