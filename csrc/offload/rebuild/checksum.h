// Checksums of device memory, which show that a replay was given, or gave, other bytes.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

namespace tse::offload {

// A small tensor on the storage's device. It reads the range once, and the host does not wait.
at::Tensor checksum(const c10::Storage& storage, size_t start, size_t stop);

// The host waits for the answer.
bool is_same_checksum(const at::Tensor& a, const at::Tensor& b);

// Raises `message` unless the two are the same. See Note [Deferred checks] for when.
void require_same_checksum(at::Tensor expected, at::Tensor actual, std::string message);

// The comparisons that one backward pass has put off.
//
// Note [Deferred checks]
// ~~~~~~~~~~~~~~~~~~~~~~
// To compare checksums on an accelerator, the host has to wait for it. So a backward pass collects
// its comparisons and makes them all at its end, and until then what it has rebuilt may be wrong.
// Such bytes can outlive the pass, in a graph that is retained, even if the pass fails. Each record
// that a pass rebuilds therefore holds that pass's checks, and any other reader must pass them.
class DeferredChecks {
 public:
  // Those of the pass that is running on this thread. Null if it has put nothing off.
  static std::shared_ptr<DeferredChecks> current();

  void add(at::Tensor expected, at::Tensor actual, std::string message);
  // Makes the comparisons so far. One that fails is kept, so that every later call raises too.
  void require_passed();

 private:
  struct Comparisons {
    std::vector<at::Tensor> expected, actual;
    std::vector<std::string> messages;
  };

  std::unordered_map<c10::Stream, Comparisons> by_stream_;  // The stream that took the checksums.
  size_t added_ = 0;
};

}  // namespace tse::offload
