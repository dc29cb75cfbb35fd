// Managed weights and their homes. torch_storage_ext/_C.pyi describes each name.
#include "bindings.h"
#include "convert.h"
#include "offload/cpu/mapped_pages.h"
#include "offload/weights/file_homes.h"
#include "offload/weights/pinned_homes.h"

namespace tse::python {

void add_weights(PyObject* module) {
  using offload::Departure;
  using offload::Homes;
  using offload::PinnedHomes;
  using offload::Weight;
  constexpr const char* kKinds[] = {"weight", "table", "state"};
  constexpr const char* kPlaces[] = {"on device", "cached", "leaving", "at home", "arriving"};

  auto scope = py::reinterpret_borrow<py::module_>(module);
  py::class_<Departure, std::shared_ptr<Departure>>(scope, "Departure", py::module_local())
      .def("is_done", torch::wrap_pybind_function(+[](Departure& self) { return self.is_done(); }))
      .def("finish", torch::wrap_pybind_function(+[](Departure& self) { self.finish(); }));

  py::class_<Weight, std::shared_ptr<Weight>>(scope, "Weight", py::module_local())
      .def_readonly("nbytes", &Weight::nbytes)
      .def_readonly("device", &Weight::device)
      .def_property_readonly("kind", [=](const Weight& self) { return kKinds[int(self.kind)]; })
      .def("place", [=](const Weight& self) { return kPlaces[int(self.place())]; })
      .def("has_home", &Weight::has_home)
      .def("is_alive", &Weight::is_alive)
      .def("start_leaving", torch::wrap_pybind_function(+[](Weight& self) {
             return self.start_leaving();
           }))
      .def("drop", torch::wrap_pybind_function(+[](Weight& self) { self.drop(); }))
      .def("prefetch", torch::wrap_pybind_function(+[](Weight& self) { self.prefetch(); }))
      .def("prepare_use", torch::wrap_pybind_function(+[](Weight& self) { self.prepare_use(); }))
      .def("release", torch::wrap_pybind_function(+[](Weight& self) { self.release(); }))
      .def(
          "watch_address",
          [](Weight& self, const py::function& on_address_taken) {
            self.on_address_taken = [=](Weight& weight) {
              on_address_taken(weight.shared_from_this());
            };
            self.watch_address();
          })
      .def_static("of", [](py::handle storage) {
        Weight* weight = Weight::of(to_storage(storage.ptr(), "storage").unsafeGetStorageImpl());
        return weight && weight->is_alive() ? weight->shared_from_this() : nullptr;
      });

  py::class_<Homes, std::shared_ptr<Homes>>(scope, "Homes", py::module_local())
      .def("manage", [=](Homes& self, py::handle storage, const std::string& kind) {
        const auto found = std::find(std::begin(kKinds), std::end(kKinds), kind);
        TORCH_CHECK_VALUE(found != std::end(kKinds), "there is no kind of weight named ", kind);
        return self.manage(
            to_storage(storage.ptr(), "storage"), Weight::Kind(found - std::begin(kKinds)));
      });
  py::class_<PinnedHomes, Homes, std::shared_ptr<PinnedHomes>>(
      scope, "PinnedHomes", py::module_local())
      .def(py::init<c10::Device, const std::vector<size_t>&>())
      .def_property_readonly("planned_bytes", &PinnedHomes::planned_bytes);
  scope.def("file_homes", &offload::make_file_homes);
  scope.def("absent_weight_bytes", [] { return offload::MappedPages::absent_bytes; });
}

}  // namespace tse::python
