// A saved tensor whose bytes may leave from under it.
#pragma once

#include "ledger.h"

namespace tse::offload {

// Note [Hollow tensors]
// ~~~~~~~~~~~~~~~~~~~~~
// Plain autograd holds the very tensor that an op was given. Its backward therefore sees the same
// object, with its class, its attributes, its base and any later `tensor.data = other`. We hold
// that tensor too. Once nobody else does, we take its storage away, and leave it hollow until a
// reader asks for it. Its record is then free to leave.
//
// A view holds its base, and a wrapper its inner tensors. When such a tensor is ours alone, so are
// its references to those parts, which then become hollow in the same way.
//
// An op's own result is different. Holding it would make a reference cycle through its grad_fn, so
// plain autograd holds only its data, and so do we.
class HeldTensor : public std::enable_shared_from_this<HeldTensor> {
 public:
  // All the saves of a tensor share one of these, so that we hold it exactly once.
  static std::shared_ptr<HeldTensor> of(const at::Tensor& tensor);
  // Holds the data of a plain dense tensor whose storage is the record's.
  static std::shared_ptr<HeldTensor> data_of(
      const at::Tensor& tensor, std::shared_ptr<Record> record);
  // Makes hollow the tensors that others have let go of.
  static void collect(size_t extra_scans = 0);

  explicit HeldTensor(at::Tensor tensor) : tensor_(std::move(tensor)) {}
  ~HeldTensor();

  // A trusted reader may get an alias. See Note [Handing a storage back].
  at::Tensor read(bool reader_is_trusted);

  // For its metadata only, as it may be hollow.
  const at::Tensor& peek() const {
    return tensor_;
  }

 private:
  struct Part {
    std::shared_ptr<HeldTensor> held;
    size_t HeldTensor::* references;  // The count in `held` that has our tensor's reference.
    bool is_shadowed = false;         // See Note [Shadow storages].
  };

  bool is_ours_alone() const;
  // Returns whether other tensors may now be ours alone too.
  bool make_hollow();
  at::Tensor fill();
  void let_go_of_parts();

  const at::Tensor tensor_;
  bool is_original_ = true;
  bool is_hollow_ = false;
  std::shared_ptr<Record> record_;   // While it is hollow, unless it is a wrapper.
  c10::SmallVector<Part, 1> parts_;  // While it is hollow.
  size_t references_from_views_ = 0, references_from_wrappers_ = 0;  // From hollow ones.
};

}  // namespace tse::offload
