// Streams, and the two clocks that order them: virtual time, and happens-before.
//
// Note [Work runs at launch]
// Every kernel and copy computes its result at once, on the thread that launches it. The timeline
// only says when real hardware would have run it. A missing wait therefore never changes a value:
// it shows as a report from the race detector, the same on every run.
#pragma once

#include <c10/core/Stream.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "link.h"

namespace sim {

constexpr int kDevices = 2;
// As on CUDA, new streams come in turn from a fixed set. Stream 0 is the default one.
constexpr int kSideStreams = 32;
constexpr int kStreamsPerDevice = kSideStreams + 1;
constexpr int kStreams = kDevices * kStreamsPerDevice;

// Mirrors Rates in __init__.py, which has the defaults.
struct Rates {
  double flops_per_second;
  double memory_bytes_per_second;
  double link_bytes_per_second;
  double kernel_seconds;
  double launch_seconds;
  double tile_length;
};

// Numbers the streams of all devices.
using StreamIndex = int;

inline StreamIndex index_of(const c10::Stream& stream) {
  TORCH_CHECK(
      stream.device_type() == c10::kPrivateUse1 && stream.device_index() >= 0 &&
          stream.device_index() < kDevices && stream.id() >= 0 && stream.id() < kStreamsPerDevice,
      stream,
      " is not a stream of the simulated device");
  return stream.device_index() * kStreamsPerDevice + static_cast<int>(stream.id());
}

inline c10::DeviceIndex device_of(StreamIndex stream) {
  return static_cast<c10::DeviceIndex>(stream / kStreamsPerDevice);
}

inline std::string describe(StreamIndex stream) {
  return c10::str("stream ", stream % kStreamsPerDevice, " of sim:", stream / kStreamsPerDevice);
}

// A point in the run: how many ops of each stream are known to precede it, and its virtual time.
struct Moment {
  std::array<uint64_t, kStreams> ops{};
  double seconds = 0;

  void move_after(const Moment& other) {
    for (StreamIndex stream = 0; stream < kStreams; ++stream) {
      ops[stream] = std::max(ops[stream], other.ops[stream]);
    }
    seconds = std::max(seconds, other.seconds);
  }
};

enum Direction { kToDevice, kToHost };

// What crosses the link, by Direction.
using LinkBytes = std::array<double, 2>;

// Note [Host threads]
// The locks that order host threads cannot be seen from here, so what one thread has waited for
// counts as finished for all. Time is another matter. Threads that launch kernels, such as the main
// one and autograd's, take turns at one step and share its clock. Any other thread works in the
// background: its waits move only its own clock, and never lengthen the step.
class Timeline {
 public:
  Rates rates{};
  int64_t host_blocks = 0;

  static void join_foreground() {
    in_foreground_ = true;
  }

  Moment host() const {
    return {finished_.ops, now_seconds()};
  }

  double now_seconds() const {
    return std::max(foreground_seconds_, thread_seconds_);
  }

  // When all that is queued on `stream` will have finished. This is what an event holds.
  Moment tail(StreamIndex stream) const {
    Moment moment = host();
    moment.move_after(tails_[stream]);
    return moment;
  }

  // The same for all the streams of a device.
  Moment device_tail(c10::DeviceIndex device) const {
    Moment moment = host();
    for (int id = 0; id < kStreamsPerDevice; ++id) {
      moment.move_after(tails_[device * kStreamsPerDevice + id]);
    }
    return moment;
  }

  // These two queue one op, and return the moment at which it ends. Kernels of different streams
  // overlap freely, and a kernel's traffic over the link overlaps its other work.
  const Moment& launch_kernel(StreamIndex stream, double busy_seconds, LinkBytes link_bytes) {
    join_foreground();
    Moment& end = enqueue(stream);
    const double start_seconds = end.seconds;
    end.seconds += rates.kernel_seconds + busy_seconds;
    for (const Direction direction : {kToDevice, kToHost}) {
      if (const double seconds = link_bytes[direction] / rates.link_bytes_per_second; seconds > 0) {
        const double crossed = link(stream, direction).serve_kernel(start_seconds, seconds);
        end.seconds = std::max(end.seconds, crossed + rates.kernel_seconds);
      }
    }
    return end;
  }

  const Moment& launch_copy(StreamIndex stream, Direction direction, double bytes) {
    Moment& end = enqueue(stream);
    const double seconds = rates.kernel_seconds + bytes / rates.link_bytes_per_second;
    end.seconds = link(stream, direction).copy(end.seconds, seconds);
    return end;
  }

  void stream_wait(StreamIndex stream, const Moment& moment) {
    tails_[stream].move_after(moment);
  }

  void host_wait(const Moment& moment) {
    host_blocks += in_foreground_ && moment.seconds > now_seconds();
    advance_to(moment.seconds);
    finished_.move_after(moment);
  }

  // A wait inside an allocator. It takes time but orders nothing: nobody may rely on it.
  void host_idle_until(double seconds) {
    host_wait({{}, seconds});
  }

  // Time spent under a lock that launches need too, so it lengthens the step from any thread.
  void hold_up_launches(double seconds) {
    foreground_seconds_ = (in_foreground_ ? now_seconds() : foreground_seconds_) + seconds;
  }

  bool host_query(const Moment& moment) {
    if (moment.seconds > now_seconds()) {
      advance_to(now_seconds() + rates.launch_seconds);  // so that a polling loop ends
      return false;
    }
    finished_.move_after(moment);
    return true;
  }

 private:
  // The stream's new tail, with the time at which the op can start.
  Moment& enqueue(StreamIndex stream) {
    advance_to(now_seconds() + rates.launch_seconds);
    Moment& end = tails_[stream] = tail(stream);
    ++end.ops[stream];
    return end;
  }

  Link& link(StreamIndex stream, Direction direction) {
    Link& found = links_[device_of(stream)][direction];
    found.forget_until(foreground_seconds_);
    return found;
  }

  void advance_to(double seconds) {
    double& clock = in_foreground_ ? foreground_seconds_ : thread_seconds_;
    clock = std::max(clock, seconds);
  }

  std::array<Moment, kStreams> tails_;
  Moment finished_;  // all that the host has waited for
  Link links_[kDevices][2];
  double foreground_seconds_ = 0;
  static inline thread_local double thread_seconds_ = 0;
  static inline thread_local bool in_foreground_ = false;
};

}  // namespace sim
