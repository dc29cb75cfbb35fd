#include "wait_timer.h"

#include "offload/base/streams.h"
#include "offload/torch/backends.h"

namespace tse::offload {

WaitTimer::WaitTimer(c10::Device device, double seconds_per_byte)
    : device_(device), shortest_bytes_(seconds_per_byte > 0 ? 50e-6 / seconds_per_byte : 0) {}

WaitTimer::~WaitTimer() {
  if (birthplace_.is_inherited()) {  // See Note [Interrupts and forks].
    new std::deque<Wait>(std::move(waits_));
  }
}

// A figure for the report is never worth a failed step, so an error only ends the timing.
std::unique_ptr<c10::Event> WaitTimer::record() noexcept {
  try {
    if (can_time_ && !birthplace_.is_inherited()) {
      auto event = std::make_unique<c10::Event>(device_.type(), compat::kTimedEvent);
      event->record(current_stream(device_));
      return event;
    }
  } catch (const std::exception&) {
    can_time_ = false;
  }
  return nullptr;
}

std::unique_ptr<Listener::Span> WaitTimer::time(size_t copy_bytes) {
  struct Span final : Listener::Span {
    explicit Span(std::shared_ptr<WaitTimer> of) : timer(std::move(of)), began(timer->record()) {}
    ~Span() override {
      if (began) {
        timer->end(std::move(began));
      }
    }

    const std::shared_ptr<WaitTimer> timer;
    std::unique_ptr<c10::Event> began;
  };
  is_complete &= copy_bytes >= shortest_bytes_;
  return copy_bytes >= shortest_bytes_ ? std::make_unique<Span>(shared_from_this()) : nullptr;
}

void WaitTimer::end(std::unique_ptr<c10::Event> began) noexcept {
  if (auto ended = record()) {
    waits_.push_back({std::move(began), std::move(ended)});
    add_up_finished(/*keep=*/256);
  }
}

void WaitTimer::add_up_finished(size_t keep) {
  try {
    while (waits_.size() > keep && waits_.front().ended->query()) {
      seconds_ += waits_.front().began->elapsedTime(*waits_.front().ended) / 1e3;
      waits_.pop_front();
    }
  } catch (const std::exception&) {
    can_time_ = false;
    waits_.clear();
  }
}

std::optional<double> WaitTimer::seconds() {
  if (birthplace_.is_inherited()) {
    return std::nullopt;
  }
  for (add_up_finished(0); !waits_.empty(); add_up_finished(0)) {
    Wait oldest = std::move(waits_.front());
    waits_.pop_front();
    {
      const py::gil_scoped_release no_gil;
      oldest.ended->synchronize();
    }
    waits_.push_front(std::move(oldest));
  }
  return can_time_ ? std::optional(seconds_) : std::nullopt;
}

}  // namespace tse::offload
