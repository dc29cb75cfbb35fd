// An accelerator's weight, whose home is pinned host memory.
//
// Note [Uses that nobody foresaw]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// In plain torch any stream may read a frozen weight at any time, with no wait and no
// `record_stream`. So once a weight has a home, a profiler callback sees each op of every thread
// that takes a managed storage, and the write barrier sees the kernels that go round torch. Each
// stream that they find becomes one of that weight's *users*. What ran before the callback was set
// is covered by waiting for the device once, when a batch's first home is made. Then:
//
// 1. A user waits for the copy that filled the memory that the storage points to.
// 2. A copy waits for every user, and for the last copy the other way.
// 3. The device's memory is freed with every user recorded on it.
// 4. A writer waits for a copy that is reading the bytes, and that copy no longer counts.
// 5. While another thread is inside an op that takes the weight, it does not move.
// 6. A weight that a graph has captured never moves again.
// 7. Nor does one while a `ctx` has its address, or once our own `data_ptr` has given that out.
//
// None of these blocks the host. Without a write barrier, as before torch 2.13, rule 4 cannot be
// kept. Then the current stream waits for each copy as it starts, and no copy counts as clean.
#pragma once

#include <c10/core/Event.h>

#include <thread>

#include "offload/torch/write_watch.h"
#include "pinned_homes.h"

namespace tse::offload {

class PinnedWeight final : public Weight {
 public:
  PinnedWeight(const c10::Storage& storage, Kind kind, std::shared_ptr<PinnedHomes> homes);
  ~PinnedWeight() override;

  Place place() const override;
  bool has_home() const override {
    return points_home_ || other_;
  }
  std::shared_ptr<Departure> start_leaving() override;
  void drop() override;
  void prefetch() override;
  void prepare_use() override;
  void release() override;
  void watch_address() override;

  // For use_hooks.cpp. The first and the last are called on the thread and stream of the use.
  void begin_op();
  void end_op(std::thread::id thread);
  void before_write();

 private:
  class Leaving;
  struct User {
    c10::Stream stream;
    bool has_waited;
  };
  // Each marks the end of the latest copy that way.
  struct Copies {
    c10::Event in, out;
  };

  // Null unless it is alive, and rules 5 to 7 allow a move.
  c10::Storage movable_storage() const;
  void add_current_user();
  void start_copy(const c10::Storage& storage);
  void swap_memory(const c10::Storage& storage);
  void keep_device_copy_for(c10::Stream stream);
  void free_device_copy();
  void end_departure();
  void assert_state() const;

  const std::shared_ptr<PinnedHomes> homes_;
  bool points_home_;
  c10::DataPtr other_;  // The home or the device's copy: whichever the storage does not point to.
  WriteWatch watch_;    // Since the latest copy began.
  bool was_copied_ = false;  // Whether a copy to or from `other_` began with the watch.
  bool is_captured_ = false;
  Leaving* leaving_ = nullptr;
  std::unique_ptr<Copies> copies_;
  c10::SmallVector<User, 1> users_;
  c10::SmallVector<std::thread::id, 2> threads_in_ops_;
  std::shared_ptr<void> use_hook_;
};

}  // namespace tse::offload
