#include "costs.h"

#include <cmath>

#include "offload/base/streams.h"
#include "offload/torch/backends.h"

namespace tse::offload {

Costs::Work Costs::work_of(const OpCall& call) {
  Work work{1, 0};
  const auto add = [&](const at::Tensor& tensor) {
    if (is_plain_dense(*tensor.unsafeGetTensorImpl())) {
      work.bytes += double(tensor.nbytes());
    }
  };
  for_each_tensor(call.inputs, add);
  for_each_tensor(call.outputs, add);
  const auto input = [&](size_t i) -> const at::Tensor& { return call.inputs[i].toTensor(); };
  using Arithmetic = OpInfo::Arithmetic;
  if (call.op && call.op->arithmetic != Arithmetic::kNone) {
    double terms = 0;  // For each element of the result.
    if (call.op->arithmetic == Arithmetic::kProduct) {
      const bool adds = call.inputs.size() > 2 && call.inputs[2].isTensor();
      terms = double(input(adds ? 1 : 0).size(-1));
    } else if (call.op->arithmetic == Arithmetic::kConvolution) {
      terms = double(input(1).numel()) / double(std::max<int64_t>(input(1).size(0), 1));
    } else {
      terms = double(input(1).size(-2));
    }
    work.flops = 2 * terms * double(call.outputs[0].toTensor().numel());
  }
  return work;
}

void Costs::begin_step() {
  for (; !samples_.empty() && samples_.front().ended->query(); samples_.pop_front()) {
    const Sample& sample = samples_.front();
    learn(sample.key, sample.work, sample.began->elapsedTime(*sample.ended) / 1e3);
  }
  if (++steps_ <= kStepsThatAreAllTimed || (steps_ & (steps_ - 1)) == 0) {
    for (auto& [key, kind] : kinds_) {
      kind.samples = 0;
    }
    wants_timing_ = true;
  }
  is_timing_ = std::exchange(wants_timing_, false);
  began_seconds_ = 0;
  began_ = nullptr;
}

void Costs::start() {
  is_disturbed_ = false;
  if (device_.is_cpu()) {
    began_seconds_ = now_seconds();
  } else if (is_timing_ && can_time_) {
    try {
      record(began_);
      began_on_ = current_stream(device_);
    } catch (const c10::Error&) {  // The device has no events.
      can_time_ = false;
      began_ = nullptr;
    }
  }
}

double Costs::stop(const OpCall& call) {
  const Work work = work_of(call);
  const Key key(call.kind(), std::ilogb(work.bytes), std::ilogb(work.flops + 1));
  if (device_.is_cpu() && began_seconds_ > 0) {
    learn(key, work, now_seconds() - began_seconds_);
  }
  Kind& kind = kinds_[key];
  if (began_ && current_stream(device_) == began_on_ && kind.samples < kTimingsOfEachKind) {
    ++kind.samples;
    if (!is_disturbed_) {
      samples_.push_back({key, work, std::move(began_), nullptr});
      record(samples_.back().ended);
    }
  }
  wants_timing_ |= kind.samples == 0;
  if (kind.seconds_per_amount > 0) {
    return kind.seconds_per_amount * work.amount();
  }
  if (const auto rate = by_op_.find(call.kind()); rate != by_op_.end()) {
    return rate->second.seconds_per_amount * work.amount();
  }
  return std::max(
      work.bytes * per_byte_.seconds_per_amount, work.flops * per_flop_.seconds_per_amount);
}

void Costs::learn(const Key& key, const Work& work, double seconds) {
  double& rate = kinds_[key].seconds_per_amount;
  rate = rate > 0 ? std::min(rate, seconds / work.amount()) : seconds / work.amount();
  by_op_[std::get<0>(key)].learn(rate, work.amount());
  (work.flops > 0 ? per_flop_ : per_byte_).learn(rate, work.amount());
}

void Costs::record(std::unique_ptr<c10::Event>& event) const {
  if (!event) {
    event = std::make_unique<c10::Event>(device_.type(), compat::kTimedEvent);
  }
  event->record(current_stream(device_));
}

}  // namespace tse::offload
