// What the engine asks of a place that holds bytes: the disk, or host memory.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <optional>

#include "offload/plan/facts.h"

namespace tse::offload {

using plan::Window;

// A transfer that holds on to its source until it is finished.
class Departure {
 public:
  virtual ~Departure() = default;
  // Whether `finish` would wait for nothing.
  virtual bool is_done() = 0;
  // Lets go of the source as soon as that is safe, unless the transfer failed.
  virtual void finish() = 0;
  // Whether it has succeeded and let go of the source by itself. Asking costs next to nothing.
  virtual bool has_let_go() const {
    return false;
  }
};

// A storage that has come back.
struct Arrival {
  c10::Storage storage;
  // Unless it is empty, this must be called before each use, on the stream of that use.
  std::function<void(const c10::Storage&)> prepare_use;
};

// The bytes of one storage, held by a tier. Dropping it stops its transfers and frees all that it
// holds. The bytes come back in a new storage, as often as they are asked for. While the original
// is still on its way out, that is what comes back.
class Copy : public Departure {
 public:
  // Whether dropping it would make an accelerator wait for the transfer out.
  virtual bool holds_its_source() const {
    return false;
  }
  // Says that `prefetch` will be called soon.
  virtual void stage() {}
  // Starts bringing the bytes back, and returns false if that would have had to wait.
  virtual bool prefetch() = 0;
  virtual Arrival fetch() = 0;
  // Drops whatever was prefetched or staged.
  virtual void forget() = 0;
};

// Stores the bytes of one device.
class Tier {
 public:
  explicit Tier(Window in_flight) : window(in_flight) {}
  virtual ~Tier() = default;

  // Starts copying a storage, and keeps it alive until that is finished. It is copied whole,
  // because whoever reads a view of it can reach every byte.
  virtual std::shared_ptr<Copy> store(const c10::Storage& storage) = 0;
  // Called as each tensor is saved, on the stream that it is saved on.
  virtual void note_save() {}
  // Called as a forward pass begins.
  virtual void begin_block() {}
  // Returns when what the tier has passed on to another has left it.
  virtual void drain() {}
  // The measured time of a transfer one way, or 0 before there has been one.
  virtual double seconds_per_byte() = 0;
  // The same, but never 0. It may wait for a trial copy of a small part of `used_bytes`.
  virtual double measure(size_t used_bytes) = 0;
  // Whether storing so much would pin more memory.
  virtual bool must_pin(size_t /*nbytes*/) const {
    return false;
  }
  // Whether transfers run on a stream of their own, which the compute stream has to wait for.
  virtual bool has_copy_stream() const {
    return false;
  }
  // How far beyond the prefetches `Copy::stage` is to be called, if at all.
  virtual std::optional<Window> staging_window() const {
    return std::nullopt;
  }

  const Window window;
};

}  // namespace tse::offload
