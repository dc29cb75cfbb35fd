// Host buffers for one accelerator's activations, carved from pinned slabs and reused.
#pragma once

#include <c10/core/Storage.h>

#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <vector>

#include "offload/base/process.h"

namespace tse::offload {

// Some bytes of a pool, in one or more pieces. Dropping the buffer returns them.
struct HostBuffer {
  struct Piece {
    c10::Storage slab;
    size_t start;
    size_t nbytes;
  };
  size_t nbytes;
  std::vector<Piece> pieces;
};

// Reserves at most 1.25 times the most bytes that were ever in use at once. Pinning is slow, so it
// keeps them until it dies, and then gives them back to the system.
//
// torch's pinned allocator rounds each request up to a power of two, which can double the memory.
// So the pool asks for nothing else, and a buffer may span several slabs, which also means that
// fragmentation never makes the pool grow.
class PinnedPool : public std::enable_shared_from_this<PinnedPool> {
 public:
  // Each piece starts at a multiple of `granule_bytes`. Pools that share `pin` stop pinning, and
  // warn, together.
  PinnedPool(c10::Device device, size_t granule_bytes, std::shared_ptr<bool> pin)
      : device_(device), granule_bytes_(granule_bytes), pin_(std::move(pin)) {}
  ~PinnedPool();

  std::shared_ptr<HostBuffer> allocate(size_t nbytes);
  bool has_room_for(size_t nbytes) const {
    return round_up(nbytes) <= free_bytes_;
  }

 private:
  using Slab = const c10::StorageImpl*;

  void grow(size_t missing_bytes);
  void add_free(Slab slab, size_t start, size_t nbytes);
  void remove_free(Slab slab, size_t start, size_t nbytes);
  size_t round_up(size_t nbytes) const {
    return (nbytes + granule_bytes_ - 1) / granule_bytes_ * granule_bytes_;
  }

  const c10::Device device_;
  const size_t granule_bytes_;
  const std::shared_ptr<bool> pin_;
  std::map<Slab, c10::Storage> slabs_;
  // The free extents, by place for merging and by size for the best fit.
  std::map<std::pair<Slab, size_t>, size_t> by_place_;
  std::set<std::tuple<size_t, Slab, size_t>> by_size_;
  size_t reserved_bytes_ = 0;
  size_t free_bytes_ = 0;
  const Birthplace birthplace_;
};

}  // namespace tse::offload
