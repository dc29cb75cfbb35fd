#include "facts.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/DynamicTypes.h>

namespace tse::offload {
namespace {

py::tuple describe(const c10::DimVector& shape) {
  return py::tuple(py::cast(std::vector(shape.begin(), shape.end())));
}

py::tuple describe(const SavedStorage& saved) {
  return py::make_tuple(
      saved.number,
      saved.nbytes,
      describe(saved.shape),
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
      interval.held_bytes,
      interval.weight_bytes,
      interval.needed_bytes,
      interval.chunk_bytes,
      interval.gradient_bytes);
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
  py::dict second_runs;
  for (const auto& [cause, runs] : step.second_runs) {
    second_runs[py::int_(cause)] = py::make_tuple(runs.count, runs.op);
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
      "regions"_a = step.regions,
      "refused_regions"_a = step.refused_regions,
      "second_runs"_a = second_runs,
      "state_tensor_bytes"_a = step.state_tensor_bytes,
      "other_bytes"_a = step.other_bytes,
      "old_gradient_bytes"_a = step.old_gradient_bytes,
      "new_gradient_bytes"_a = step.new_gradient_bytes,
      "square_shape"_a = describe(step.square_shape),
      "chunk_growth"_a = step.chunk_growth,
      "chunks_mlp"_a = step.chunks_mlp,
      "managed_bytes"_a = step.managed_bytes,
      "largest_weight_bytes"_a = step.largest_weight_bytes,
      "fetched_weight_bytes"_a = step.fetched_weight_bytes,
      "sent_weight_bytes"_a = step.sent_weight_bytes,
      "weight_seconds"_a = make_callable(
          [waits = step.weight_waits, seconds = step.weight_seconds](auto /*arguments*/) {
            return py::cast(waits ? waits->seconds() : std::optional(seconds));
          }),
      "disk_seconds"_a = step.disk_seconds,
      "replay_seconds"_a = step.replay_seconds,
      "timed_every_copy"_a = step.waits && step.waits->is_complete,
      "copy_seconds"_a = make_callable([waits = step.waits](auto /*arguments*/) {
        return py::cast(waits ? waits->seconds() : std::nullopt);
      }));
}

}  // namespace tse::offload
