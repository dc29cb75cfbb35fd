#include "checksum.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/sum.h>
#include <c10/core/StreamGuard.h>

#include <cmath>

#include "offload/base/raw_tensors.h"
#include "offload/core/backward_pass.h"
#include "offload/tiers/copy_stream.h"

namespace tse::offload {
namespace {

std::map<int, std::shared_ptr<DeferredChecks>>& checks_by_pass() {
  static auto* all = new std::map<int, std::shared_ptr<DeferredChecks>>;
  return *all;
}

int64_t prime_from(int64_t number) {
  for (int64_t factor = 2; factor * factor <= number; ++factor) {
    if (number % factor == 0) {
      return prime_from(number + 1);
    }
  }
  return number;
}

}  // namespace

// The words are cut into squares, which are added up, and the result is the sums of that square's
// rows and columns. Its side is a prime that grows with the range, so rows of a weight that change
// places land elsewhere in it. Sums of an odd length also show that every sign has been flipped.
at::Tensor checksum(const c10::Storage& storage, size_t start, size_t stop) {
  constexpr int64_t kSquares = 32, kMinSide = 31;
  const auto first_address = uintptr_t(storage.data()) + start;
  const size_t lowest_bits = first_address | start | stop;
  const auto word = lowest_bits % 8 == 0   ? at::kLong
                    : lowest_bits % 4 == 0 ? at::kInt
                    : lowest_bits % 2 == 0 ? at::kShort
                                           : at::kByte;
  const auto offset = int64_t(start / c10::elementSize(word));
  const auto words = int64_t((stop - start) / c10::elementSize(word));
  const int64_t side = prime_from(std::max(int64_t(std::sqrt(words / kSquares)), kMinSide));
  const int64_t area = side * side, rest = words % area;
  const OwnOps own;
  const py::gil_scoped_release no_gil;
  auto square =
      tensor_on(storage, word, {words / area, area}, {area, 1}, offset).sum(0, false, word);
  if (rest > 0) {
    square.narrow(0, 0, rest).add_(tensor_on(storage, word, {rest}, {1}, offset + words - rest));
  }
  const auto sums = square.new_empty({2 * side}, at::kLong);
  for (const int64_t dim : {0, 1}) {
    auto half = sums.narrow(0, dim * side, side);
    at::sum_out(half, square.view({side, side}), dim);
  }
  return sums;
}

bool is_same_checksum(const at::Tensor& a, const at::Tensor& b) {
  const OwnOps own;
  const py::gil_scoped_release no_gil;
  return a.equal(b);
}

void require_same_checksum(at::Tensor expected, at::Tensor actual, std::string message) {
  const int pass = compat::backward_pass_id();
  if (actual.is_cpu() || pass < 0) {
    TORCH_CHECK(is_same_checksum(expected, actual), message);
    return;
  }
  if (checks_by_pass().count(pass) == 0) {
    checks_by_pass().emplace(pass, std::make_shared<DeferredChecks>());
    at_end_of_pass([pass](bool succeeded) {
      const auto entry = checks_by_pass().extract(pass);
      if (succeeded) {
        entry.mapped()->require_passed();
      }
    });
  }
  DeferredChecks::current()->add(std::move(expected), std::move(actual), std::move(message));
}

std::shared_ptr<DeferredChecks> DeferredChecks::current() {
  const auto found = checks_by_pass().find(compat::backward_pass_id());
  return found == checks_by_pass().end() ? nullptr : found->second;
}

void DeferredChecks::add(at::Tensor expected, at::Tensor actual, std::string message) {
  auto& pairs = by_stream_[current_stream(actual.device())];
  pairs.expected.push_back(std::move(expected));
  pairs.actual.push_back(std::move(actual));
  pairs.messages.push_back(std::move(message));
  ++added_;
}

void DeferredChecks::require_passed() {
  const OwnOps own;
  // Comparing lets other threads in, so it works on a copy. See Note [The GIL is the lock].
  const size_t added_before = added_;
  for (const auto& [stream, pairs] : decltype(by_stream_)(by_stream_)) {
    const c10::StreamGuard on_stream(stream);
    if (is_same_checksum(at::cat(pairs.expected), at::cat(pairs.actual))) {
      continue;
    }
    for (size_t i = 0; i < pairs.messages.size(); ++i) {
      TORCH_CHECK(is_same_checksum(pairs.expected[i], pairs.actual[i]), pairs.messages[i]);
    }
  }
  if (added_ == added_before) {
    std::exchange(by_stream_, {});
  }
}

}  // namespace tse::offload
