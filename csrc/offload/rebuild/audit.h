// Finds out whether a checkpointed region has to run a second time, whatever the memory.
//
// Note [When a region may stay]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Results must not depend on the limit, and the oracle is the same program with no budget, in which
// every region runs twice. So what a first run saved is used only if a second run would save the
// same bytes, and would leave no trace. That is in doubt, and torch runs the region again, if:
//
// 1. It wrote to a tensor from outside, such as batch norm's statistics, or replaced one.
// 2. A tensor that it read has been written to or replaced since, or one that it saved has.
// 3. It drew from a generator that checkpointing does not put back. See _torch/checkpoint.py.
// 4. It communicated. Other ranks may choose differently, and would wait for ever.
// 5. A custom backward has already been given what it saved, and may have overwritten it.
// 6. A region around it is in doubt, since reading from this one is what runs that one again.
// 7. It ran a compiled graph that needs no gradient. Such a graph does not show what it writes to.
// 8. Backward runs under other settings than it did, such as another kernel for attention.
//
// A kernel that takes a tensor's address inside a custom Function is taken only to read it, unless
// the tensor's version changes. Every fused kernel and every 4-bit weight is read in that way.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "offload/observe/observer.h"

namespace tse::offload {

class Audit final : public CallAuditor {
 public:
  void on_call(
      const at::RecordFunction& call,
      const OpInfo* op,
      c10::ArrayRef<c10::IValue> inputs,
      bool is_outermost) override;
  void on_results(c10::ArrayRef<c10::IValue> results) override;
  void on_compiled_frame() override {
    ++unseen_graphs_;
  }
  void on_range(std::string_view name, bool begins) override;

  // The rest needs the GIL.
  void note_save(const at::Tensor& tensor);
  void doubt() {
    is_in_doubt_ = true;
  }
  bool is_in_doubt() const {
    return is_in_doubt_;
  }
  // Whether the storage was there before the region, as far as its calls show.
  bool is_from_outside(const c10::Storage& storage) const;
  // Whether it is also one that the program, and not only a kernel's caller, has a tensor on.
  bool must_last(const c10::Storage& storage) const;

  // The first run is over. Returns the records of what it read from outside.
  Records close();
  // Looks again at all that it read. `is_only_ours` says of a record that nothing but the region's
  // saves holds it any more.
  void check_inputs(const std::function<bool(const Record&)>& is_only_ours);

 private:
  struct Input {
    WriteWatch watch;
    c10::VariableVersion counter;
    int64_t version;
    bool must_last;
    c10::weak_intrusive_ptr<c10::TensorImpl>
        leaf;  // Null unless the tensor is one, such as a weight.
    std::weak_ptr<Record> record{};
  };
  static constexpr size_t kMadeHere = SIZE_MAX;

  void note_input(const at::Tensor& tensor, bool is_outermost);

  const compat::NodeKey first_node_ = compat::next_node();
  ska::flat_hash_map<const c10::StorageImpl*, size_t> known_;  // To its place in `inputs_`.
  std::vector<Input> inputs_;
  bool is_in_doubt_ = false, is_in_compiled_code_ = false, has_saved_ = false;
  int unseen_graphs_ = 0;
  int fsdp_depth_ = 0, fsdp_gathers_ = 0;
  bool fsdp_has_finished_ = false;
};

}  // namespace tse::offload
