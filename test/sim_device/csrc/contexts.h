// Each thread's current device, and the devices that CUDA would have made a context on.
//
// Note [Contexts]
// A CUDA context takes hundreds of megabytes, so a rank must never cause one on another rank's
// device. From CUDA 12 on, merely switching to a device makes its context, and so does any call
// that names no device, on the device that the thread is on. Every thread starts on device 0.
// torch's device guards avoid the switch back: if the earlier device has no context, they only
// remember it. Events switch back plainly. These are the rules of c10::cuda::SetDevice,
// ExchangeDevice and MaybeSetDevice.
#pragma once

#include <atomic>
#include <optional>

#include "timeline.h"

namespace sim {

class Contexts {
 public:
  // One bit for each device.
  static inline std::atomic<int> touched = 0;

  static void touch(c10::DeviceIndex device) {
    touched |= 1 << device;
  }

  // For a call that names no device.
  static void touch_active() {
    touch(active_);
  }

  static c10::DeviceIndex current() {
    return remembered_.value_or(active_);
  }

  static void set(c10::DeviceIndex device) {
    remembered_.reset();
    if (device != active_) {
      active_ = device;
      touch(device);
    }
  }

  static c10::DeviceIndex exchange(c10::DeviceIndex device) {
    const c10::DeviceIndex previous = current();
    if (remembered_) {
      touch(device);
    }
    set(device);
    return previous;
  }

  // How a device guard ends.
  static void restore(c10::DeviceIndex device) {
    if (touched & (1 << device)) {
      set(device);
    } else {
      remembered_ = device;
    }
  }

  // Works on `device`, and switches back plainly.
  static void visit(c10::DeviceIndex device) {
    const c10::DeviceIndex previous = current();
    set(device);
    touch(device);
    set(previous);
  }

 private:
  static inline thread_local c10::DeviceIndex active_ = 0;
  static inline thread_local std::optional<c10::DeviceIndex> remembered_;
};

}  // namespace sim
