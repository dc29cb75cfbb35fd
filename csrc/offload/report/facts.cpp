#include "facts.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/DynamicTypes.h>

namespace tse::offload {
namespace {

py::tuple describe(const SavedStorage& saved) {
  return py::make_tuple(
      saved.number,
      saved.nbytes,
      py::tuple(py::cast(std::vector(saved.shape.begin(), saved.shape.end()))),
      py::handle(reinterpret_cast<PyObject*>(torch::getTHPDtype(saved.dtype))),
      Stats::name_of(saved.reason),
      saved.maker ? saved.maker : "",
      saved.reader ? saved.reader : "",
      saved.reader_number,
      size_t(saved.fate),
      saved.let_go_at);
}

py::tuple describe(const Interval& interval) {
  return py::make_tuple(
      interval.end_seconds,
      size_t(interval.phase),
      interval.number,
      interval.peak_bytes,
      interval.saved_bytes,
      interval.freed_bytes,
      interval.held_bytes);
}

py::object describe(const Terms& terms) {
  return py::make_tuple(
      terms.limit_bytes, terms.capacity_bytes, terms.may_offload, terms.may_recompute);
}

}  // namespace

py::dict describe_step(c10::Device device, const StepFacts& step) {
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
      "peak_is_exact"_a = step.certain_peak_bytes >= step.peak.peak_bytes,
      "plain_peak_bytes"_a = step.plain_peak_bytes,
      "least_peak_bytes"_a = step.least_peak_bytes,
      "terms"_a = step.terms ? describe(*step.terms) : py::object(py::none()),
      "number"_a = step.number,
      "certain_peak_bytes"_a = step.certain_peak_bytes,
      "forward_seconds"_a = step.forward_seconds,
      "stranded_bytes"_a = step.stranded_bytes,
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
      "copy_seconds"_a = make_callable([waits = step.waits](auto /*arguments*/) {
        return py::cast(waits ? waits->seconds() : std::nullopt);
      }));
}

}  // namespace tse::offload
