#include "host_tier.h"

#include "copy_stream.h"
#include "offload/torch/raw_tensors.h"
#include "storage.h"

namespace tse::offload {

// What one device's copies share.
struct HostLink {
  CopyStream stream;
  std::shared_ptr<PinnedPool> small_pool, large_pool;
  std::shared_ptr<HostMemory> host;
  std::shared_ptr<Listener> listener;

  // Direct I/O needs whole pages, which would waste too much of a small buffer.
  PinnedPool& pool_for(size_t nbytes) const {
    return nbytes < (64 << 10) ? *small_pool : *large_pool;
  }
  std::shared_ptr<HostBuffer> allocate(size_t nbytes) const {
    return pool_for(nbytes).allocate(nbytes);
  }
};

// Bytes in a host buffer or, once spilled, on disk with a buffer only while they are staged.
class HostCopy final : public Copy {
 public:
  HostCopy(std::shared_ptr<HostLink> link, const c10::Storage& storage)
      : nbytes(storage.nbytes()),
        ticket(++link->host->admitted),
        link_(std::move(link)),
        buffer_(link_->allocate(nbytes)),
        leaving_(link_->stream.copy_out(storage, *buffer_)) {}

  ~HostCopy() override {
    leave_host();
  }

  // Takes the copy out of the host's account.
  void leave_host() {
    link_->host->held_bytes -= link_->host->copies.erase(ticket) * nbytes;
  }

  void spill() {
    auto& host = *link_->host;
    auto spill = std::make_shared<Spill>(
        host.setup->overflow_disk(), host_bytes(buffer_), link_->stream.idle_point());
    host.to_disk.add(spill, nbytes);
    host.has_spilled = true;
    spill_ = std::move(spill);
    buffer_ = nullptr;
  }

  bool is_done() override {
    return !leaving_ || !leaving_->done || leaving_->done->query();
  }

  bool holds_its_source() const override {
    return leaving_ != nullptr;
  }

  void finish() override {
    std::exchange(leaving_, nullptr);
  }

  void stage() override {
    if (!spill_ || staged_ || arriving_ || leaving_) {
      return;
    }
    if (const auto source = spill_->unwritten()) {
      staged_ = std::static_pointer_cast<HostBuffer>(source);
      return;
    }
    // An earlier copy to the device may still be reading this memory.
    auto buffer = link_->allocate(nbytes);
    reading_ = spill_->start_read(host_bytes(buffer), link_->stream.idle_point());
    staged_ = std::move(buffer);
  }

  bool prefetch() override {
    return send_back(/*wait=*/false);
  }

  Arrival fetch() override {
    send_back(/*wait=*/true);
    const auto arrived = std::exchange(arriving_, nullptr);
    arrived->unused_on.reset();
    // The original needs no wait: reading it does not disturb the copy that is reading it too.
    if (!owner_) {
      return {arrived->storage, nullptr};
    }
    return {arrived->storage, [filled = arrived->done, owner = *owner_](const auto& storage) {
              prepare_use(storage, filled.get(), owner);
            }};
  }

  void forget() override {
    const auto staged = std::exchange(staged_, nullptr);
    const auto arriving = std::exchange(arriving_, nullptr);
    reading_ = {};
  }

  const size_t nbytes;
  const int64_t ticket;

 private:
  static HostBytes host_bytes(const std::shared_ptr<HostBuffer>& buffer) {
    HostBytes bytes{buffer, {}};
    for (const auto& [slab, start, size] : buffer->pieces) {
      bytes.pieces.emplace_back(
          reinterpret_cast<char*>(address(slab, Access::kWrite)) + start, size);
    }
    return bytes;
  }

  bool send_back(bool wait) {
    if (arriving_) {
      return true;
    }
    if (leaving_) {
      arriving_ = leaving_;
      owner_ = std::nullopt;
      return true;
    }
    TORCH_CHECK(
        !birthplace_.is_inherited(),
        "this activation was offloaded by the process that this one was forked from");
    const auto buffer = buffer_ ? buffer_ : unstage(wait);
    if (buffer) {
      const auto storage = allocate_storage(link_->stream.device, nbytes);
      owner_ = link_->stream.compute_stream();
      arriving_ = link_->stream.copy_in(storage, *buffer);
      link_->listener->on_copy_back(nbytes);
    }
    return buffer != nullptr;
  }

  std::shared_ptr<HostBuffer> unstage(bool wait) {
    stage();
    if (reading_ && !wait && !reading_.has_succeeded()) {
      return nullptr;
    }
    auto buffer = std::exchange(staged_, nullptr);
    if (const auto reading = std::exchange(reading_, {})) {
      spill_->finish_read(reading);
    }
    return buffer;
  }

  const std::shared_ptr<HostLink> link_;
  const Birthplace birthplace_;
  std::shared_ptr<HostBuffer> buffer_;
  std::shared_ptr<Transfer> leaving_, arriving_;
  std::shared_ptr<Spill> spill_;
  std::shared_ptr<HostBuffer> staged_;
  PyRead reading_;  // Fills `staged_`, unless that is the buffer that was spilled.
  std::optional<c10::Stream> owner_;  // It allocated `arriving_`, unless that is the original.
};

namespace {

class HostTier final : public Tier {
 public:
  HostTier(Window window, std::shared_ptr<HostLink> link) : Tier(window), link_(std::move(link)) {}

  std::shared_ptr<Copy> store(const c10::Storage& storage) override {
    auto copy = std::make_shared<HostCopy>(link_, storage);
    link_->listener->on_copy_out(copy->nbytes);
    auto& host = *link_->host;
    host.copies.emplace(copy->ticket, copy);
    host.held_bytes += copy->nbytes;
    while (host.held_bytes > host.limit_bytes) {
      const auto oldest = host.copies.begin()->second.lock();
      oldest->leave_host();
      host.to_disk.make_room(host.setup->disk_window, oldest->nbytes, /*wait=*/true);
      oldest->spill();
    }
    return copy;
  }

  void note_save() override {
    link_->stream.note_compute_stream();
  }

  void begin_block() override {
    link_->host->limit_bytes = link_->host->setup->host_limit_bytes();
  }

  void drain() override {
    link_->host->to_disk.drain();
  }

  double seconds_per_byte() override {
    return link_->stream.seconds_per_byte();
  }

  double measure(size_t used_bytes) override {
    // That is long enough to hide a copy's latency, and too little to matter for the limit.
    const size_t nbytes = std::max<size_t>(used_bytes / 1024, 4096);
    const double rate = link_->stream.measure(
        allocate_storage(link_->stream.device, nbytes), *link_->allocate(nbytes));
    return rate > 0 ? rate : 1e-10;
  }

  bool must_pin(size_t nbytes) const override {
    return !link_->pool_for(nbytes).has_room_for(nbytes);
  }

  bool has_copy_stream() const override {
    return link_->stream.has_own_stream();
  }

  std::optional<Window> staging_window() const override {
    const auto& host = *link_->host;
    return host.has_spilled ? std::optional(host.setup->disk_window) : std::nullopt;
  }

 private:
  const std::shared_ptr<HostLink> link_;
};

}  // namespace

std::shared_ptr<Tier> make_host_tier(
    c10::Device device, std::shared_ptr<HostMemory> host, std::shared_ptr<Listener> listener) {
  const PySetup& setup = *host->setup;
  const auto pin = std::make_shared<bool>(setup.pins);
  return std::make_shared<HostTier>(
      setup.accelerator_window,
      std::make_shared<HostLink>(HostLink{
          CopyStream(device, setup.uses_streams),
          std::make_shared<PinnedPool>(device, 64, pin),
          std::make_shared<PinnedPool>(device, 4096, pin),
          std::move(host),
          std::move(listener)}));
}

}  // namespace tse::offload
