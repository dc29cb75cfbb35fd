// Checksums of device memory, which show that a replay was given, or gave, other bytes.
#pragma once

#include <ATen/core/Tensor.h>

namespace tse::offload {

// A small tensor on the storage's device. It reads the range once, and the host does not wait.
at::Tensor checksum(const c10::Storage& storage, size_t start, size_t stop);

// The host waits for the answer.
bool is_same_checksum(const at::Tensor& a, const at::Tensor& b);

// Raises `message` unless the two are the same. So that the host need not wait for an accelerator
// in the middle of a backward pass, the comparison is put off until the end of that pass.
void require_same_checksum(at::Tensor expected, at::Tensor actual, std::string message);

}  // namespace tse::offload
