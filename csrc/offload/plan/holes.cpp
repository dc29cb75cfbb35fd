#include "holes.h"

#include <algorithm>
#include <utility>

namespace tse::plan {

void Holes::arrive(const Site& site, const Jumps::Forecast& jump) {
  gradients_ = std::exchange(next_gradients_, {});
  // Their order is not known, and in the worst one a small gradient takes a large one's hole.
  std::sort(gradients_.begin(), gradients_.end());
  jump_ = jump;
  site_bytes_.add(site.nbytes);
}

Sizes Holes::certain_sizes(Sizes sizes) const {
  // The node works in a wider type or on larger shapes, and casts or sums its gradients at the end.
  if (!gradients_.empty() && jump_.least_bytes > 2 * total_of(gradients_)) {
    sizes.insert(sizes.end(), gradients_.size(), jump_.least_bytes / gradients_.size());
    return sizes;
  }
  // A fused kernel may write a gradient over what it saved, and a node may have more reads to come.
  // So a gradient counts only if the jump has room for it.
  const size_t jump_bytes = jump_.is_known ? jump_.likely_bytes : 0;
  size_t nbytes = 0;
  for (const size_t each : gradients_) {
    if (kSameSizeShare * double(nbytes + each) <= double(jump_bytes)) {
      sizes.push_back(each);
      nbytes += each;
    }
  }
  const size_t piece_bytes = std::max(site_bytes_.get(), jump_.least_bytes / kMaxTrialPieces + 1);
  for (; nbytes < jump_.least_bytes; nbytes += piece_bytes) {
    sizes.push_back(std::min(piece_bytes, jump_.least_bytes - nbytes));
  }
  return sizes;
}

Sizes Holes::likely_sizes(Sizes wanted, Device& device) const {
  const size_t nbytes = total_of(wanted) + likely_bytes();
  Sizes sizes = certain_sizes(std::move(wanted));
  size_t rest = less_by(nbytes, total_of(sizes));
  if (gradients_.empty() && rest > 0 && rest <= site_bytes_.get()) {
    sizes.push_back(rest);  // It may well be one op's result.
    return sizes;
  }
  const size_t own_bytes = std::max({largest_of(sizes), jump_.site_bytes, size_t(1)});
  const size_t widest_bytes = gradients_.empty() ? 0 : device.widest_gradient_bytes();
  for (const size_t piece_bytes : {std::max(widest_bytes, own_bytes), own_bytes}) {
    const size_t count =
        std::min(size_t(double(rest) / double(piece_bytes) + 1 - kSameSizeShare), kMaxTrialPieces);
    sizes.insert(sizes.end(), count, piece_bytes);
    rest = less_by(rest, count * piece_bytes);
  }
  return sizes;
}

}  // namespace tse::plan
