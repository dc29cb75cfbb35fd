// How long an accelerator's compute stream waits for copies.
#pragma once

#include <c10/core/Event.h>

#include <deque>
#include <optional>

#include "offload/base/process.h"
#include "offload/core/listener.h"

namespace tse::offload {

// Puts a pair of timed events around each wait of one step. The events cost the host a few
// microseconds, so a copy that is too short to hold the stream up for long is left out.
class WaitTimer : public std::enable_shared_from_this<WaitTimer> {
 public:
  // `seconds_per_byte` is the link's, or 0 if that is not known yet.
  WaitTimer(c10::Device device, double seconds_per_byte);
  ~WaitTimer();

  // Times what the current stream does while the result lives. It is null for a short copy.
  std::unique_ptr<Listener::Span> time(size_t copy_bytes);

  // Blocks until the device has passed the last wait. Nothing if the device cannot time events.
  std::optional<double> seconds();

  bool is_complete = true;  // Whether no wait has been left out.

 private:
  struct Wait {
    std::unique_ptr<c10::Event> began, ended;
  };

  std::unique_ptr<c10::Event> record() noexcept;
  void end(std::unique_ptr<c10::Event> began) noexcept;
  void add_up_finished(size_t keep);

  const c10::Device device_;
  const size_t shortest_bytes_;
  const Birthplace birthplace_;
  std::deque<Wait> waits_;
  double seconds_ = 0;
  bool can_time_ = true;
};

}  // namespace tse::offload
