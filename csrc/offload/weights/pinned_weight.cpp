#include "pinned_weight.h"

#include <c10/core/StreamGuard.h>

#include "offload/base/streams.h"
#include "offload/torch/backends.h"
#include "offload/torch/function_contexts.h"
#include "storage.h"
#include "use_hooks.h"

namespace tse::offload {
namespace {

// One stream for each direction, so that the two overlap.
c10::Stream weight_copy_stream(c10::Device device, bool out) {
  static auto* streams = new std::unordered_map<c10::Device, std::pair<c10::Stream, c10::Stream>>;
  auto found = streams->find(device);
  if (found == streams->end()) {
    const auto* backend = c10::impl::getDeviceGuardImpl(device.type());
    const std::pair both(backend->getNewStream(device, 0), backend->getNewStream(device, 0));
    found = streams->emplace(device, both).first;
  }
  return out ? found->second.second : found->second.first;
}

// It has a storage of its own, so that no write barrier sees what is done with it.
at::Tensor bytes_at(const c10::DataPtr& memory, c10::Device device, size_t nbytes) {
  const c10::Storage alias({}, nbytes, c10::DataPtr(memory.get(), device));
  return byte_tensor(alias, 0, nbytes);
}

}  // namespace

// It keeps the storage alive, so that the source of the copy is not freed under it.
class PinnedWeight::Leaving final : public Departure, public std::enable_shared_from_this<Leaving> {
 public:
  Leaving(PinnedWeight& weight, c10::Storage storage)
      : storage_(std::move(storage)),
        weight_(std::static_pointer_cast<PinnedWeight>(weight.shared_from_this())) {}

  ~Leaving() override {
    try {
      if (is_current()) {
        weight_->end_departure();
      }
    } catch (const c10::Error&) {
      // The device has failed, and its next op will say so.
    }
  }

  bool is_done() override {
    return !is_current() || weight_->copies_->out.query();
  }

  void finish() override {
    if (is_current()) {
      weight_->end_departure();
      weight_->drop();
    }
    std::exchange(storage_, {});
  }

 private:
  bool is_current() const {
    return weight_->leaving_ == this && !weight_->birthplace_.is_inherited();
  }

  c10::Storage storage_;
  const std::shared_ptr<PinnedWeight> weight_;
};

PinnedWeight::PinnedWeight(
    const c10::Storage& storage, Kind kind, std::shared_ptr<PinnedHomes> homes)
    : Weight(storage, kind),
      homes_(std::move(homes)),
      points_home_(PinnedHomes::is_home(storage.data_ptr())),
      copies_(new Copies{c10::Event(device.type()), c10::Event(device.type())}) {
  add_current_user();  // Most likely it allocated the storage, and may still be filling it.
  if (points_home_) {  // An earlier Weight left it there, and its users are unknown.
    use_hook_ = hook_ops();
    homes_->synchronize_once();
  }
}

PinnedWeight::~PinnedWeight() {
  if (!birthplace_.is_inherited()) {
    try {  // From now on, nothing makes a stream wait for these.
      copies_->in.synchronize();
      copies_->out.synchronize();
      return;
    } catch (const c10::Error&) {
      // The device has failed, or the process is ending.
    }
  }
  (void)copies_.release();
  (void)other_.release_context();
}

Weight::Place PinnedWeight::place() const {
  if (points_home_) {
    return other_ ? Place::kArriving : Place::kAtHome;
  }
  if (!was_copied_ || !watch_.is_untouched()) {
    return Place::kOnDevice;
  }
  return leaving_ ? Place::kLeaving : Place::kCached;
}

std::shared_ptr<Departure> PinnedWeight::start_leaving() {
  if (!has_home() && movable_storage()) {
    use_hook_ = hook_ops();
    // Other threads run meanwhile.
    if (auto home = homes_->allocate(nbytes); !has_home()) {
      other_ = std::move(home);
    }
  }
  const auto storage = movable_storage();
  if (!storage || points_home_) {
    drop();
    return no_departure(place() == Place::kAtHome);
  }
  if (place() == Place::kLeaving) {
    return leaving_->shared_from_this();
  }
  if (place() == Place::kOnDevice) {
    start_copy(storage);
    if (!watch_.is_untouched()) {  // No write could be seen.
      swap_memory(storage);
      free_device_copy();
      return no_departure(/*has_left=*/true);
    }
  }
  const auto departure = std::make_shared<Leaving>(*this, storage);
  leaving_ = departure.get();
  assert_state();
  return departure;
}

void PinnedWeight::drop() {
  if (place() == Place::kArriving && !birthplace_.is_inherited()) {
    // It may be last in a long queue, so the allocator waits for it, and no stream does.
    keep_device_copy_for(weight_copy_stream(device, /*out=*/false));
    free_device_copy();
  } else if (const auto storage = movable_storage(); storage && place() == Place::kCached) {
    swap_memory(storage);
    free_device_copy();
  }
}

void PinnedWeight::prefetch() {
  if (leaving_ && is_alive()) {
    return end_departure();
  }
  if (place() != Place::kAtHome || !movable_storage()) {
    return;
  }
  auto memory = std::move(allocate_storage(device, nbytes).mutable_data_ptr());
  const auto storage = movable_storage();
  if (!storage || place() != Place::kAtHome) {
    return;
  }
  other_ = std::move(memory);
  try {
    start_copy(storage);
  } catch (...) {
    free_device_copy();
    throw;
  }
  if (!watch_.is_untouched()) {  // No write could be seen.
    swap_memory(storage);
  }
}

void PinnedWeight::prepare_use() {
  if (place() == Place::kArriving) {
    if (const auto storage = movable_storage(); storage && watch_.is_untouched()) {
      return swap_memory(storage);
    }
  }
  if (!birthplace_.is_inherited()) {
    add_current_user();
  }
}

void PinnedWeight::release() {
  Weight::release();
  if (points_home_) {
    drop();
  } else if (!birthplace_.is_inherited()) {
    end_departure();
    was_copied_ = false;
    other_.clear();  // No home is used twice, and its slab waits for the device.
  }
}

void PinnedWeight::watch_address() {
  if (const auto storage = live_storage()) {
    hook_writes();
    WriteWatch fresh(storage);  // Making one sets the barrier again.
    if (!was_copied_) {
      watch_ = std::move(fresh);
    }
  }
}

void PinnedWeight::begin_op() {
  if (compat::is_capturing(device)) {
    is_captured_ = true;
  } else {
    add_current_user();
  }
  threads_in_ops_.push_back(std::this_thread::get_id());
}

void PinnedWeight::end_op(std::thread::id thread) {
  threads_in_ops_.erase(std::find(threads_in_ops_.begin(), threads_in_ops_.end(), thread));
}

void PinnedWeight::before_write() {
  if (birthplace_.is_inherited()) {
    return;
  }
  if (compat::is_capturing(device)) {
    is_captured_ = true;
    return;
  }
  if (on_address_taken && is_alive()) {
    on_address_taken(*this);
  }
  prepare_use();
  (points_home_ ? copies_->in : copies_->out).block(current_stream(device));
  if (place() == Place::kArriving) {  // It could not be taken up, and is about to be out of date.
    drop();
  }
}

c10::Storage PinnedWeight::movable_storage() const {
  const auto is_other = [](auto thread) { return thread != std::this_thread::get_id(); };
  const bool is_in_use = std::any_of(threads_in_ops_.begin(), threads_in_ops_.end(), is_other);
  const auto storage = is_in_use || is_captured_ ? c10::Storage() : live_storage();
  const bool has_escaped =
      storage && (address_has_escaped(storage) || a_context_points_into(storage.data(), nbytes));
  return has_escaped ? c10::Storage() : storage;
}

void PinnedWeight::add_current_user() {
  const auto stream = current_stream(device);
  auto user =
      std::find_if(users_.begin(), users_.end(), [&](auto& each) { return each.stream == stream; });
  if (user == users_.end()) {
    user = users_.insert(user, {stream, false});
  }
  if (!user->has_waited) {
    (points_home_ ? copies_->out : copies_->in).block(stream);
    user->has_waited = true;
  }
}

void PinnedWeight::start_copy(const c10::Storage& storage) {
  const bool out = !points_home_;
  const auto stream = weight_copy_stream(device, out);
  was_copied_ = false;
  hook_writes();
  watch_ = WriteWatch(storage);
  add_current_user();
  for (const User& user : users_) {
    wait_for_stream(stream, user.stream);
  }
  (out ? copies_->in : copies_->out).block(stream);
  const OwnOps own;
  const c10::StreamGuard on_own_stream(stream);
  bytes_at(other_, out ? c10::kCPU : device, nbytes)
      .copy_(bytes_at(storage.data_ptr(), out ? device : c10::kCPU, nbytes), /*non_blocking=*/true);
  (out ? copies_->out : copies_->in).record(stream);
  was_copied_ = true;
  assert_state();
}

void PinnedWeight::swap_memory(const c10::Storage& storage) {
  (points_home_ ? copies_->in : copies_->out).block(current_stream(device));
  other_ = exchange_memory(storage, std::move(other_));
  points_home_ = !points_home_;
  leaving_ = nullptr;
  for (User& user : users_) {
    user.has_waited = user.stream == current_stream(device);
  }
  add_current_user();
  assert_state();
}

void PinnedWeight::keep_device_copy_for(c10::Stream stream) {
  c10::impl::getDeviceGuardImpl(device.type())->recordDataPtrOnStream(other_, stream);
}

void PinnedWeight::free_device_copy() {
  for (const User& user : users_) {
    keep_device_copy_for(user.stream);
  }
  if (users_.size() > 1) {  // The stream that allocated it may not be one that has waited.
    keep_device_copy_for(weight_copy_stream(device, /*out=*/false));
    keep_device_copy_for(weight_copy_stream(device, /*out=*/true));
  }
  other_.clear();
  was_copied_ = false;
  assert_state();
}

void PinnedWeight::end_departure() {
  leaving_ = nullptr;
  copies_->out.block(current_stream(device));
}

void PinnedWeight::assert_state() const {
  TORCH_INTERNAL_ASSERT(!other_ || PinnedHomes::is_home(other_) != points_home_);
  TORCH_INTERNAL_ASSERT(!was_copied_ || other_);
  TORCH_INTERNAL_ASSERT(!leaving_ || (!points_home_ && other_));
  TORCH_INTERNAL_ASSERT(!points_home_ || was_copied_ == bool(other_));
  TORCH_INTERNAL_ASSERT(use_hook_ || !has_home());
  if (const auto storage = live_storage()) {
    TORCH_INTERNAL_ASSERT(PinnedHomes::is_home(storage.data_ptr()) == points_home_);
  }
}

}  // namespace tse::offload
