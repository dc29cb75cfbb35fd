// What autograd holds in place of a tensor that it saved.
#pragma once

#include "record.h"

namespace tse::offload {

// A tensor's contents: the tensor itself, a layout over a record, or a wrapper's saved parts.
//
// Note [Following a tensor]
// ~~~~~~~~~~~~~~~~~~~~~~~~~
// Plain autograd holds the very tensor that an op was given, so its backward sees a later
// `tensor.data = other`. To do the same, we hold that tensor for as long as anybody else does, and
// only then let its record or its parts take its place. If its data was exchanged meanwhile, the
// tensor itself stays. An op's own result is different: holding it would make a reference cycle
// through its grad_fn, so plain autograd holds only its data, and so do we.
class Contents {
 public:
  // The tensor stays where it is, and so does every other view of its storage.
  static std::shared_ptr<Contents> kept(const at::Tensor& tensor);
  static std::shared_ptr<Contents> on_record(
      const at::Tensor& tensor, std::shared_ptr<Record> record);
  // `parts` is a SavedWrapper of offload/_saved_wrapper.py.
  static std::shared_ptr<Contents> of_wrapper(const at::Tensor& wrapper, py::object parts);

  // Stops following the tensors that nobody else holds.
  static void collect(size_t extra_scans = 0);

  ~Contents();

  // See Note [Handing a storage back] for who may be trusted.
  at::Tensor unpack(bool reader_is_trusted) const;

  // Null for a tensor that is kept, and for a wrapper.
  const std::shared_ptr<Record>& record() const {
    return record_;
  }
  bool may_leave() const {
    return record_ || parts_;
  }

  std::shared_ptr<Ticket> ticket;  // Null for what the journal leaves out.

 private:
  static std::shared_ptr<Contents> following(const at::Tensor& tensor);
  void stop_following();

  at::Tensor tensor_;
  c10::intrusive_ptr<c10::TensorImpl> layout_;  // All of the tensor but its storage.
  std::shared_ptr<Record> record_;
  py::object parts_;
  bool is_following_ = false;
};

// One save of a tensor. Autograd skips its check for in-place edits when hooks are set, so this
// keeps the tensor's version counter and makes the check.
class SavedTensor {
 public:
  SavedTensor(const at::Tensor& tensor, std::shared_ptr<Contents> saved);
  SavedTensor(const SavedTensor&) = delete;
  ~SavedTensor();

  at::Tensor unpack(bool reader_is_trusted) const;

  void skip_version_check() {
    counter_ = c10::VariableVersion(c10::VariableVersion::DISABLED);
  }

  const std::shared_ptr<Contents> contents;
  const compat::NodeKey node;
  const c10::Device device;

 private:
  c10::VariableVersion counter_;
  uint32_t version_ = 0;
  std::shared_ptr<Record> listed_record_;  // `listing_` is in this record's ledger.
  Ledger::Saves::iterator listing_;
};

// Whether the tensor is no more than a layout over a storage with data.
bool is_plain_dense(const c10::TensorImpl& tensor);

// The first byte of its storage that a plain dense tensor uses, and the end of the last.
std::pair<size_t, size_t> byte_range(const c10::TensorImpl& tensor);

}  // namespace tse::offload
