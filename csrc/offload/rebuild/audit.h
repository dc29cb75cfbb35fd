// Finds out whether a checkpointed region has to run a second time, whatever the memory.
//
// Note [When a region may stay]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Results must not depend on the limit, and the oracle is the same program with no budget, in which
// every region runs twice. So what a first run saved is used only if a second run would save the
// same bytes, and would leave no trace. That is in doubt, and torch runs the region again, if:
//
//  1. It wrote to a tensor from outside, such as batch norm's statistics, or replaced one.
//  2. A tensor that it read has been written to or replaced since, or one that it saved has.
//  3. It drew from a generator that checkpointing does not put back: one of torch's, Python's or
//     NumPy's global ones, one that it passed to an op, or the state of cuDNN's recurrent dropout.
//  4. It communicated. Other ranks may choose differently, and would wait for ever.
//  5. A custom backward has already been given what it saved, and may have overwritten it.
//  6. A region around it is in doubt, since reading from this one is what runs that one again.
//  7. It ran a compiled graph that needs no gradient. Such a graph does not show what it writes to.
//  8. Backward runs under other settings than it did, such as another kernel for attention.
//  9. It stored a tensor that it made: Python still holds one, and not through the region's result
//     or a Function's `ctx`. That is how `self.mean = ...` shows, whoever holds the old tensor.
// 10. It saved tensors on two devices. A region has its price on one.
// 11. It was read before it had ended, or it raised.
//
// A region's doubt at its end passes to the one around it, whose second run would include it. So
// each call is shown to the innermost audit alone, and the outermost watches all that any of them
// reads from outside. Nesting therefore costs nothing more for each op.
//
// A kernel that takes a tensor's address inside a custom Function is taken only to read it, unless
// the tensor's version changes. Every fused kernel and every 4-bit weight is read in that way.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "offload/observe/observer.h"
#include "offload/torch/nodes.h"

namespace tse::offload {

// The first reason that was found for running a region again.
struct Doubt {
  // In the order of Note [When a region may stay].
  enum class Cause {
    kNone,
    kWrote,
    kInputChanged,
    kDrew,
    kCommunicated,
    kSpent,
    kOuterRegion,
    kUnseenGraph,
    kOtherSettings,
    kStoredATensor,
    kTwoDevices,
    kUnfinished,
  };

  Cause cause = Cause::kNone;
  std::string op{};  // The op that wrote, drew or communicated, where that is known.
};

class Audit final : public CallAuditor {
 public:
  // `outer` is the audit of the region around this one, if there is one, and must outlive this.
  explicit Audit(Audit* outer);

  void on_call(
      const at::RecordFunction& call,
      const OpInfo* op,
      c10::ArrayRef<c10::IValue> inputs,
      bool is_outermost) override;
  void on_results(c10::ArrayRef<c10::IValue> results) override;
  void on_new_tensor(const at::Tensor& tensor) override;
  void on_compiled_frame() override {
    ++unseen_graphs_;
  }
  void on_range(std::string_view name, bool begins) override;

  // The rest needs the GIL.
  void note_save(const at::Tensor& tensor);
  // Only the first call counts.
  void doubt(Doubt::Cause cause = Doubt::Cause::kUnfinished, std::string_view op = {});
  bool is_in_doubt() const {
    return doubt_.cause != Doubt::Cause::kNone;
  }
  const Doubt& reason() const {
    return doubt_;
  }
  // Whether it ran a custom Function, or an op from outside ATen.
  bool has_custom_calls() const {
    return has_custom_calls_;
  }
  // Whether the storage was there before the region, as far as its calls show.
  bool is_from_outside(const c10::Storage& storage) const;
  // Whether it is also one that the program, and not only a kernel's caller, has a tensor on.
  bool must_last(const c10::Storage& storage) const;

  // As the first run ends, looks for cause 9. A second run that `stops_early` ends at the last
  // save.
  void check_stores(bool stops_early);
  // The first run is over. Returns the records of what it read from outside.
  Records close();
  // Whether anything that it read has been written to or replaced. `is_only_ours` says of a record
  // that nothing but the region's saves holds it any more.
  bool inputs_have_changed(const std::function<bool(const Record&)>& is_only_ours) const;
  // The first op that declared a write to a tensor from outside, or nothing.
  std::string_view first_writer() const {
    return first_writer_;
  }

  bool is_of_this_thread() const {
    return first_node_.first == compat::next_node().first;
  }
  // Whether it has a weak reference to the tensor. It can drop those once it is in doubt.
  bool refers_to(const c10::TensorImpl& tensor) const;
  void drop_references();

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Input {
    WriteWatch watch;
    c10::VariableVersion counter;
    int64_t version;
    bool must_last;
    WeakTensor leaf;  // Null unless the tensor is one, such as a weight.
    std::weak_ptr<Record> record{};
  };
  // What a region and all those inside it have made. The audits are numbered as they begin, so an
  // open one has made the storages that have its number or a higher one.
  struct Made {
    size_t audits = 0;
    ska::flat_hash_map<const c10::StorageImpl*, size_t> storages;
    std::vector<WeakTensor> tensors;
  };

  void note_input(const at::Tensor& tensor, bool is_outermost);
  void note_writes(const OpInfo& op, c10::ArrayRef<c10::IValue> inputs, const char* name);

  Made own_made_;  // Only the outermost audit's is used, and only until it closes.
  Audit& outermost_;
  Made& made_;
  const size_t number_, first_tensor_, first_context_;
  size_t tensors_at_last_save_;
  const compat::NodeKey first_node_ = compat::next_node();
  ska::flat_hash_map<const c10::StorageImpl*, size_t> input_places_;  // In `inputs_`.
  std::vector<Input> inputs_;
  Doubt doubt_;
  const char* first_writer_ = "";
  bool is_in_compiled_code_ = false, has_saved_ = false, has_custom_calls_ = false;
  int unseen_graphs_ = 0;
  int fsdp_depth_ = 0, fsdp_gathers_ = 0;
  bool fsdp_has_finished_ = false;
};

}  // namespace tse::offload
