// Checkpointed regions, as _torch/checkpoint.py sees them. torch_storage_ext/_C.pyi describes each
// name.
#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "offload/base/python_calls.h"
#include "offload/engine/region_runs.h"
#include "offload/torch/checkpoint_frame.h"
#include "offload/torch/generators.h"
#include "offload/torch/hooks.h"

namespace tse::python {
namespace {

using offload::Region;
using offload::RegionRuns;

constexpr const char* kRegionSaveName = "torch_storage_ext.region_save";

struct RegionSave {
  offload::CheckpointFrame::Holder holder;
  std::shared_ptr<Region::Save> save;

  static RegionSave& in(PyObject* capsule) {
    TORCH_CHECK_TYPE(PyCapsule_IsValid(capsule, kRegionSaveName), "this is not a saved tensor");
    return *static_cast<RegionSave*>(PyCapsule_GetPointer(capsule, kRegionSaveName));
  }
  py::object to_python() && {
    return py::capsule(new RegionSave(std::move(*this)), kRegionSaveName, [](PyObject* self) {
      const py::error_scope keeps_the_current_exception;
      delete &in(self);
    });
  }
};

// Both hooks are native, so that the engine can tell who is reading. See Note [Handing a storage
// back], and for the two runs, Note [Blocks open and close in C++].
struct FirstRun {
  FirstRun(
      std::shared_ptr<RegionRuns> of,
      py::object torch_pack,
      py::object torch_unpack,
      const std::tuple<py::list, py::list, py::list>& lists,
      bool early_stop)
      : runs(std::move(of)),
        generators{std::get<0>(lists), std::get<1>(lists), std::get<2>(lists)},
        stops_early(early_stop) {
    const auto frame = std::make_shared<offload::CheckpointFrame>(torch_pack, torch_unpack);
    pack = offload::make_callable([runs = runs, frame](auto arguments) {
      TORCH_CHECK_TYPE(THPVariable_Check(arguments.at(0)), "a pack hook takes a tensor");
      auto holder = frame->pack(arguments[0], /*may_wait=*/runs->region().is_kept());
      return RegionSave{std::move(holder), runs->save(THPVariable_Unpack(arguments[0]))}
          .to_python();
    });
    unpack = offload::make_callable([frame, generators = generators](auto arguments) {
      const RegionSave& packed = RegionSave::in(arguments.at(0));
      const Region::Save& save = *packed.save;
      const size_t runs_saved = save.region->runs_saved();
      if (auto kept = RegionRuns::read(save)) {
        if (save.region->runs_saved() != runs_saved) {
          generators.set_as_a_second_run_would();
        }
        return py::cast(std::move(*kept));
      }
      const py::object again = frame->unpack(packed.holder);
      return THPVariable_Check(again.ptr())
                 ? again
                 : py::cast(
                       offload::Engine::unpack(
                           offload::Packed::from_python(
                               py::object(again.attr(offload::interned("packed"))))));
    });
  }

  void enter() {
    states_before = generators.states();
    compat::push_saved_tensors_hooks(pack, unpack);
    runs->enter_first_run();
  }

  void exit(const py::args& exception) const {
    compat::remove_saved_tensors_hooks(pack.ptr());
    runs->exit_first_run();
    offload::Audit& audit = *runs->region().audit;
    const bool has_returned = exception[0].is_none();
    if (has_returned && !audit.is_in_doubt() && generators.states() != states_before) {
      audit.doubt(offload::Doubt::Cause::kDrew);
    }
    if (has_returned) {
      audit.check_stores(stops_early);
    }
    runs->close(has_returned);
  }

  std::shared_ptr<RegionRuns> runs;
  py::object pack, unpack;
  offload::Generators generators;
  std::string states_before;
  bool stops_early;
};

void note_replacement(const at::Tensor& old) {
  offload::WriteWatch::announce_replacement(offload::storage_under(old));
  for (const at::Tensor& part : offload::movable_parts(old)) {
    note_replacement(part);
  }
}

struct SecondRun {
  void enter() const {
    runs->prepare_second_run();
    compat::push_saved_tensors_hooks(pack, unpack);
    runs->enter_second_run();
  }

  void exit(const py::args& /*exception*/) const {
    compat::remove_saved_tensors_hooks(pack.ptr());
    runs->exit_second_run();
  }

  std::shared_ptr<RegionRuns> runs;
  py::object pack, unpack;
};

}  // namespace

void add_regions(PyObject* module) {
  auto scope = py::reinterpret_borrow<py::module_>(module);
  py::class_<RegionRuns, std::shared_ptr<RegionRuns>>(scope, "Region", py::module_local())
      .def_static("for_this_thread", &RegionRuns::for_this_thread)
      .def("is_nested", &RegionRuns::is_nested)
      .def("save_again", [](RegionRuns& runs, const at::Tensor& tensor) {
        return offload::Packed::to_python(runs.save_again(tensor));
      });
  py::class_<FirstRun>(scope, "FirstRun", py::module_local())
      .def(
          py::init<
              std::shared_ptr<RegionRuns>,
              py::object,
              py::object,
              const std::tuple<py::list, py::list, py::list>&,
              bool>())
      .def("__enter__", &FirstRun::enter)
      .def("__exit__", &FirstRun::exit);
  py::class_<SecondRun>(scope, "SecondRun", py::module_local())
      .def(py::init<std::shared_ptr<RegionRuns>, py::object, py::object>())
      .def("__enter__", &SecondRun::enter)
      .def("__exit__", &SecondRun::exit);
  scope.def("note_replacement", &note_replacement);
  scope.def("innermost_pack_hook", &compat::innermost_pack_hook);
}

}  // namespace tse::python
