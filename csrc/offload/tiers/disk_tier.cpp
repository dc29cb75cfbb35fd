#include "disk_tier.h"

#include "offload/torch/raw_tensors.h"
#include "storage.h"

namespace tse::offload {
namespace {

HostBytes bytes_of(const c10::Storage& storage) {
  auto* data = reinterpret_cast<char*>(address(storage, Access::kRead));
  return {std::make_shared<c10::Storage>(storage), {{data, storage.nbytes()}}};
}

class DiskCopy final : public Copy {
 public:
  DiskCopy(const PyDisk& disk, const c10::Storage& storage, std::shared_ptr<Listener> listener)
      : spill_(disk, bytes_of(storage), py::none()),
        nbytes_(storage.nbytes()),
        listener_(std::move(listener)) {}

  bool is_done() override {
    return spill_.is_done();
  }

  void finish() override {
    spill_.finish();
  }

  bool has_let_go() const override {
    return spill_.has_let_go();
  }

  bool prefetch() override {
    if (arriving_) {
      return true;
    }
    if (const auto source = spill_.unwritten()) {
      arriving_ = *std::static_pointer_cast<c10::Storage>(source);
      return true;
    }
    auto storage = allocate_storage(c10::kCPU, nbytes_);
    reading_ = spill_.start_read(bytes_of(storage), py::none());
    arriving_ = std::move(storage);
    listener_->on_copy_back(nbytes_);
    return true;
  }

  Arrival fetch() override {
    prefetch();
    auto storage = std::exchange(arriving_, {});
    if (const auto reading = std::exchange(reading_, {})) {
      spill_.finish_read(reading);
    }
    return {std::move(storage), nullptr};
  }

  void forget() override {
    const auto storage = std::exchange(arriving_, {});
    reading_ = {};
  }

 private:
  Spill spill_;
  const size_t nbytes_;
  const std::shared_ptr<Listener> listener_;
  c10::Storage arriving_;
  PyRead reading_;  // Fills `arriving_`, unless that is the original.
};

class DiskTier final : public Tier {
 public:
  DiskTier(PyDisk disk, Window window, std::shared_ptr<Listener> listener)
      : Tier(window), disk_(std::move(disk)), listener_(std::move(listener)) {}

  std::shared_ptr<Copy> store(const c10::Storage& storage) override {
    listener_->on_copy_out(storage.nbytes());
    return std::make_shared<DiskCopy>(disk_, storage, listener_);
  }

  double seconds_per_byte() override {
    return disk_.seconds_per_byte();
  }

  double measure(size_t /*used_bytes*/) override {
    const double rate = seconds_per_byte();
    return rate > 0 ? rate : 1e-9;  // A trial would wear the disk, and the first write will tell.
  }

 private:
  const PyDisk disk_;
  const std::shared_ptr<Listener> listener_;
};

}  // namespace

Spill::Spill(const PyDisk& disk, HostBytes source, const py::object& wait_for_device)
    : source_(source.owner), spill_(disk.write(std::move(source), wait_for_device)) {}

bool Spill::is_done() {
  return source_.expired() || spill_.is_done();
}

void Spill::finish() {
  if (!source_.expired()) {
    spill_.finish();
  }
}

std::shared_ptr<void> Spill::unwritten() {
  if (is_done()) {
    finish();  // Reports a write that has failed.
  }
  return source_.lock();
}

std::shared_ptr<Tier> make_disk_tier(
    PyDisk disk, Window window, std::shared_ptr<Listener> listener) {
  return std::make_shared<DiskTier>(std::move(disk), window, std::move(listener));
}

}  // namespace tse::offload
