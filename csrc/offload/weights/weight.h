// A storage whose bytes may leave its device, and that stays right for every reader and writer.
//
// Note [A weight that is away]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A weight keeps its storage object for ever, and only the bytes under it move. Its *home* is a
// place that the device's kernels can address: pinned host memory, or for the CPU a mapped file. So
// a use that nobody foresaw is slow, and never wrong. The storage's DataPtr owns whatever it points
// to, so the storage is whole when its Weight dies.
//
//     kOnDevice --start_leaving--> kLeaving --finish--> kAtHome --prefetch--> kArriving
//         ^ ^                       |   |                ^   ^                  |   |
//         | +-------a write---------+   | prefetch       |   +------drop--------+   |
//         |                             v                |                          |
//         +---------a write--------- kCached ----drop----+                          |
//                                       ^                                           |
//                                       +---------------prepare_use-----------------+
//
// A write in kArriving is a `prepare_use` and then a write. A write at home changes no state. The
// CPU has no second copy, so there a write never changes the state, and leaving is done at once.
//
// Every move may be asked for in every state. One that does not apply does nothing, as does one
// that is not safe just now, so `place` has the last word. A move that throws has changed nothing.
//
// An accelerator's weight changes its address when it moves. So it must not be moved between the
// time that a kernel's caller takes the address, or announces a write, and that kernel's launch.
//
// See Note [The GIL is the lock].
#pragma once

#include "offload/base/process.h"
#include "offload/core/tier.h"

namespace tse::offload {

class WeightListener;

class Weight : public std::enable_shared_from_this<Weight> {
 public:
  enum class Kind {
    kWeight,
    kTable,  // An embedding, of which a step reads only some rows.
    kOptimizerState,
  };
  enum class Place {
    kOnDevice,  // There is no home yet, or the device's bytes may have been written since.
    kCached,    // The device and the home agree for certain.
    kLeaving,   // They will agree, once the copy home has ended.
    kAtHome,
    kArriving,  // The storage points home, and a copy to the device has been started.
  };

  virtual ~Weight();

  // Null if the storage is not managed.
  static Weight* of(const c10::StorageImpl* storage);
  // Whether it is managed. Only this function may be called without the GIL.
  static bool exists_for(const c10::StorageImpl* storage);

  // False once it has been released, or its storage has died, been resized or got other memory.
  // Such a weight never moves, and its owners should drop it, since it may hold a home.
  bool is_alive() const {
    return static_cast<bool>(live_storage());
  }
  virtual Place place() const = 0;
  virtual bool has_home() const = 0;

  // Starts copying it home, unless the two agree already. The first time, it makes the home, which
  // blocks. `finish` makes the current stream wait for the copy, and is then a `drop`. A departure
  // that is dropped unfinished leaves the weight in kCached.
  virtual std::shared_ptr<Departure> start_leaving() = 0;
  // Frees the device's copy, if that loses nothing. On the CPU it also applies in kAtHome, where it
  // gives back the pages that an unforeseen use has brought in.
  virtual void drop() = 0;
  // Allocates on the current stream, and starts copying it in. It also calls off a departure.
  virtual void prefetch() = 0;
  // Says that the current stream is about to use it. It takes up a prefetch, and starts none.
  virtual void prepare_use() = 0;

  // Stops managing it. It stays where it is, and any second copy of it is freed.
  virtual void release();

  // A kernel that torch cannot see shows itself only by asking for a writable address. After this
  // call, the next such request calls `on_address_taken`, which may move the weight. The requests
  // after that do so once the write barrier is back. Accelerators only, and from torch 2.13.
  virtual void watch_address() {}
  std::function<void(Weight&)> on_address_taken;

  // See Note [When a weight is in use].
  std::weak_ptr<WeightListener> listener;
  int open_uses = 0;

  const c10::Device device;
  const size_t nbytes;
  const Kind kind;

 protected:
  Weight(const c10::Storage& storage, Kind kind);

  // Null unless it is alive.
  c10::Storage live_storage() const;
  // Gives the storage other memory with the same bytes, unseen by its version and its barrier.
  c10::DataPtr exchange_memory(const c10::Storage& storage, c10::DataPtr memory);
  // What `start_leaving` returns if there is nothing left to do.
  static std::shared_ptr<Departure> no_departure(bool has_left);

  const Birthplace birthplace_;

 private:
  bool is_released_ = false;
  const c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  // What the storage's DataPtr is, unless somebody else has replaced it.
  const void* address_;
  c10::DeleterFnPtr deleter_;
};

// Where a batch of weights will have their homes.
class Homes {
 public:
  virtual ~Homes() = default;
  // The storage's Weight, which is a new one unless it has one. Null if it cannot be managed,
  // because its memory is not torch's to move.
  std::shared_ptr<Weight> manage(const c10::Storage& storage, Weight::Kind kind);

 private:
  virtual std::shared_ptr<Weight> make_weight(const c10::Storage& storage, Weight::Kind kind) = 0;
};

}  // namespace tse::offload
