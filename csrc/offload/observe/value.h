// What the storages of a forward pass hold, and how each came to hold it.
//
// Note [What makes a replay safe]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A replay must give the very bits that were dropped, whatever the program does between the two
// passes. Where a rule below is in doubt, the storage is kept or offloaded instead. The rules rest
// on Note [The write barrier], so with a torch that has none, no op is replayed.
//
// 1. The op is pure, or is dropout and gets the same numbers again. It runs again with the same
// layouts and alignments, on the
//    same stream, outside autograd and autocast, and under the same global settings. No
//    saved-tensor hook of the user's ran inside it, as such a hook may edit the result unseen.
// 2. The result has been watched since it was made, and nobody has touched it. Nor can they, as it
//    is dropped only when it is ours alone.
// 3. An input that is an activation is rebuilt in turn, or has a record that is untouched and ours
//    alone too. If backward hands that to a reader who might write to it, we keep a clone.
// 4. A small input, such as a bias or a running mean, is copied into the recipe.
// 5. A large input from outside the pass is watched, and copied just before anybody writes to it.
//    Its address may have been taken before the watch began, so it must also be a tensor that a
//    program may not write to between the passes anyway: a parameter, or one that autograd saved.
#pragma once

#include "draw.h"
#include "offload/core/record.h"
#include "offload/torch/write_watch.h"
#include "settings.h"

namespace tse::offload {

struct OpInfo;
struct Value;

// A tensor argument of a recipe. One of its last three members says where its bytes are, or
// none if the op overwrites them all unread.
struct Operand {
  size_t argument;
  c10::ScalarType dtype;
  c10::DimVector sizes, strides;
  int64_t offset;
  size_t start, stop;
  bool requires_grad;  // Some ops choose their kernel by this.
  std::shared_ptr<Value> value;
  Snapshot snapshot;
  std::optional<WriteWatch> outside;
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
  std::shared_ptr<const Draw> draw;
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

  WriteWatch watch;  // Until it is sealed or spoiled.
  const c10::StorageImpl* key;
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

}  // namespace tse::offload
