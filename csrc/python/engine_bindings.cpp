// The offloading engine, as Python sees it. torch_storage_ext/_C.pyi describes each name.
#include <torch/csrc/DynamicTypes.h>

#include "../offload/engine.h"
#include "../offload/tiers/copy_stream.h"
#include "bindings.h"
#include "convert.h"

namespace tse::python {
namespace {

using offload::Engine;
using offload::Packed;

// The hooks run for every saved tensor, so they are plain C functions rather than pybind11's.
template <PyObject* (*kBody)(PyObject*, PyObject*)>
py::object make_hook(const char* name, const py::object& self) {
  static PyMethodDef definition = {
      name,
      [](PyObject* owner, PyObject* argument) -> PyObject* {
        try {
          return kBody(owner, argument);
        } catch (...) {
          torch::translate_exception_to_python(std::current_exception());
          return nullptr;
        }
      },
      METH_O,
      nullptr};
  return py::reinterpret_steal<py::object>(checked(PyCFunction_New(&definition, self.ptr())));
}

PyObject* pack_hook(PyObject* engine, PyObject* tensor) {
  to_tensor(tensor, "tensor");
  const auto& held = *static_cast<std::shared_ptr<Engine>*>(PyCapsule_GetPointer(engine, nullptr));
  return Packed::to_python(held->pack(tensor)).release().ptr();
}

PyObject* keep_hook(PyObject* /*self*/, PyObject* object) {
  to_tensor(object, "tensor");
  const at::Tensor& tensor = THPVariable_Unpack(object);
  std::unique_ptr<Packed> packed(
      new Packed{{tensor, offload::Contents::kept(tensor)}, nullptr, nullptr});
  return Packed::to_python(std::move(packed)).release().ptr();
}

PyObject* unpack_hook(PyObject* /*self*/, PyObject* packed) {
  return THPVariable_Wrap(Engine::unpack(Packed::from_python(packed)));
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
      "copy_seconds"_a = py::cpp_function(
          [waits = step.waits] { return waits ? waits->seconds() : std::nullopt; }));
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
      .def("enter", &Engine::enter)
      .def("exit", &Engine::exit)
      .def("pause", &Engine::pause)
      .def("resume", &Engine::resume)
      .def("synchronize", &Engine::synchronize)
      .def("last_steps", &last_steps)
      .def("pack_hook", [](std::shared_ptr<Engine> engine) {
        const py::capsule held(new std::shared_ptr<Engine>(std::move(engine)), [](void* pointer) {
          delete static_cast<std::shared_ptr<Engine>*>(pointer);
        });
        return make_hook<pack_hook>("pack", held);
      });
  scope.attr("keep_hook") = make_hook<keep_hook>("keep_hook", py::none());
  scope.attr("unpack_hook") = make_hook<unpack_hook>("unpack_hook", py::none());
  py::setattr(scope, "leave_out_wait", py::cpp_function([](int wait) {
                offload::wait_left_out = offload::Wait(wait);
              }));
}

}  // namespace tse::python
