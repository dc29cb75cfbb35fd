// What the storages of a forward pass hold, and how each came to hold it.
//
// Note [What makes a replay safe]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A replay must give the very bits that were dropped. Where a rule below is in doubt, the storage
// is kept or offloaded instead. Where a rule breaks after the drop, backward raises.
//
// The op is pure and deterministic. It runs again with the same layouts and alignments, on the same
// stream, outside autograd and autocast, and under the same global settings. No saved-tensor hook
// of the user's ran inside it, as such a hook may edit the result before we see it.
//
// The result has not been written to since. Nor can it be, as it is dropped only when it is ours
// alone. Writes are found in three ways: the observer sees ops that write, nothing that an opaque
// call was given is trusted, and Note [The write barrier] catches all the rest. Where torch has no
// barrier, each replay is compared with a checksum of the dropped bytes.
//
// Each input is one of three kinds:
// 1. An activation that is rebuilt in turn, or that has a record. That record must be unwritten and
//    ours alone too. If backward hands it to a reader who might write to it, we keep a clone.
// 2. A small tensor, such as a bias or a running mean. The recipe has a copy of it.
// 3. A large tensor from outside the pass, such as a weight. It must still be allocated at the time
//    of the drop, which rules out weights that FSDP has freed. If the observer sees a write to it
//    coming, we keep a copy. Any other change shows in its checksum, taken after the op and again
//    after the replay. One taken before the replay would miss a write by another thread or stream.
#pragma once

#include <array>

#include "offload/core/record.h"

namespace tse::offload {

struct OpInfo;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// The global settings that can change the bits of a result.
struct NumericSettings {
  static NumericSettings now(c10::Device device);
  // The name of one that differs and that matters to the op, or null.
  const char* difference(const NumericSettings& other, const OpInfo& op) const;

  std::array<uint64_t, 8> values;
};

// A copy of a byte range. Kernels choose their vector width by alignment, so it keeps that too.
struct Snapshot {
  static Snapshot of(const c10::Storage& original, size_t start, size_t stop, size_t itemsize);

  c10::Storage storage;
  int64_t offset = 0;  // In elements.
};

// An input of the third kind.
struct OutsideInput {
  // Null if it has died, or has been freed or moved.
  c10::Storage present() const;

  WeakStorage storage;
  const void* address;
  size_t start, stop, itemsize;
  at::Tensor checksum;
  int programs = 0;  // How many read it.
  bool is_lost = false;
  Snapshot snapshot;  // Taken just before a write.
};

// A tensor argument of a recipe. One of its last three members says where its bytes are.
struct Operand {
  size_t argument;
  c10::ScalarType dtype;
  c10::DimVector sizes, strides;
  int64_t offset;
  size_t start, stop;
  bool requires_grad;  // Some ops choose their kernel by this.
  std::shared_ptr<Value> value;
  Snapshot snapshot;
  std::shared_ptr<OutsideInput> outside;
};

// An op and its arguments. It holds no activation alive.
struct Recipe {
  const OpInfo* op;
  std::vector<c10::IValue> arguments;  // With None, or an empty list, where the operands go.
  c10::SmallVector<Operand, 2> operands;
  size_t result_bytes;
  double seconds;
  NumericSettings settings;
  c10::Stream stream;
};

// The contents of one storage, from the op that wrote them until the next write.
struct Value {
  // Whether the storage is known to hold this value still.
  bool is_intact() const;
  // Its storage is ours alone from now on, so it is checked one last time and no longer tracked.
  void seal();
  // Its storage may hold something else from now on. The recipe still gives the value.
  void spoil();
  // Its record has gone. Dropping the recipe here keeps chains of values short.
  void retire() {
    const auto retired = std::move(recipe);
  }

  WeakStorage storage;
  const void* address;
  size_t nbytes;
  std::shared_ptr<const Recipe> recipe{};
  size_t output = 0;  // Which of the recipe's results it is.
  int depth = 0;      // The longest run of recipes from here to values that have records.
  std::weak_ptr<Record> record{};
  int reads = 0;
  bool is_sealed = false;
  bool is_spoiled = false;
};

// Storages are tracked while any thread is inside a block.
void begin_tracking();
void end_tracking();

// Starts to track a storage that an op has just filled.
std::shared_ptr<Value> track(const c10::Storage& storage);
// The last value that the storage was known to hold, intact or not.
std::shared_ptr<Value> tracked_value(const c10::Storage& storage);
std::shared_ptr<OutsideInput> track_outside(const c10::Storage& storage, const Operand& operand);
// How many of the storage's weak references are there only because it is tracked.
size_t tracking_reference_count(const c10::Storage& storage);

// An op is about to write to the storage. Returns its value, if that was intact until now.
std::shared_ptr<Value> before_write(const c10::Storage& storage);
// Code that we cannot see is about to be given the storage, which may be null.
void distrust(const c10::Storage& storage);

}  // namespace tse::offload
