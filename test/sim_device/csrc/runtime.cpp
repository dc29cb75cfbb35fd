// Devices, streams and events, as torch.accelerator, torch.Stream and torch.Event reach them.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <atomic>
#include <utility>

#include "allocators.h"
#include "generator.h"

namespace sim {
namespace {

// An event is the Moment at which it was last recorded. Each method switches devices as its twin in
// CUDAGuardImpl does: see Note [Contexts].
class DeviceGuardImpl final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override {
    return c10::kPrivateUse1;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    return kDevices;
  }

  c10::Device getDevice() const override {
    return {type(), Contexts::current()};
  }

  void setDevice(c10::Device device) const override {
    Contexts::set(resolve(device).index());
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    Contexts::restore(resolve(device).index());
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    return {type(), Contexts::exchange(resolve(device).index())};
  }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    const c10::DeviceIndex device = resolve({type(), index}).index();
    Contexts::visit(device);
    LockedMachine machine;
    machine->graphs.forbid_in_capture("waiting for the device");
    machine->timeline.host_wait(machine->timeline.device_tail(device));
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(device);
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolve(device));
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> created = 0;
    TORCH_CHECK(LockedMachine()->has_streams, "Backend doesn't support creating a new Stream.");
    Contexts::touch(resolve(device).index());
    return c10::Stream(c10::Stream::UNSAFE, resolve(device), 1 + created++ % kSideStreams);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = current_stream(stream.device());
    current_stream_ids[previous.device_index()] = stream.id();
    return previous;
  }

  bool queryStream(const c10::Stream& stream) const override {
    Contexts::touch(device_of(index_of(stream)));
    LockedMachine machine;
    machine->graphs.forbid_in_capture("querying a stream");
    return machine->timeline.host_query(machine->timeline.tail(index_of(stream)));
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    Contexts::touch(device_of(index_of(stream)));
    LockedMachine()->synchronize(index_of(stream));
  }

  // It overrides nothing on an older torch.
  bool isStreamCapturing(const c10::Stream& stream) const {
    return LockedMachine()->graphs.capturing_on(index_of(stream)) != 0;
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    DeviceAllocator::get()->recordStream(data, stream);
  }

  void record(
      void** event,
      const c10::Stream& stream,
      c10::DeviceIndex device,
      c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(
        device == -1 || device == stream.device_index(),
        "an event of sim:",
        static_cast<int>(device),
        " cannot be recorded on ",
        stream);
    Contexts::visit(device_of(index_of(stream)));
    LockedMachine machine;
    TORCH_CHECK(machine->has_streams, "Backend doesn't support events.");
    if (!*event) {
      *event = new Moment;
    }
    moment(*event) = machine->timeline.tail(index_of(stream));
  }

  void block(void* event, const c10::Stream& stream) const override {
    Contexts::visit(device_of(index_of(stream)));
    LockedMachine machine;
    if (machine->obeys(stream.id() ? Ordering::kSideStreamWaits : Ordering::kDefaultStreamWaits)) {
      machine->timeline.stream_wait(index_of(stream), moment(event));
    }
  }

  bool queryEvent(void* event) const override {
    Contexts::touch_active();
    LockedMachine machine;
    machine->graphs.forbid_in_capture("querying an event");
    return machine->timeline.host_query(moment(event));
  }

  void synchronizeEvent(void* event) const override {
    Contexts::touch_active();
    LockedMachine machine;
    machine->graphs.forbid_in_capture("waiting for an event");
    if (machine->obeys(Ordering::kEventSynchronize)) {
      machine->timeline.host_wait(moment(event));
    }
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex device) const override {
    Contexts::visit(device);
    const LockedMachine machine;
    machine->graphs.forbid_in_capture("querying an event");
    TORCH_CHECK(
        std::max(moment(start).seconds, moment(end).seconds) <= machine->timeline.now_seconds(),
        "Both events must be completed before calculating elapsed time.");
    return (moment(end).seconds - moment(start).seconds) * 1e3;
  }

  void destroyEvent(void* event, c10::DeviceIndex device) const noexcept override {
    Contexts::visit(device);
    delete static_cast<Moment*>(event);
  }

 private:
  static Moment& moment(void* event) {
    return *static_cast<Moment*>(event);
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return true;
  }

  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override {
    return true;
  }

  c10::DeviceIndex deviceCount() const override {
    return kDevices;
  }

  c10::DeviceIndex getCurrentDevice() const override {
    return Contexts::current();
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }

  bool isPinnedPtr(const void* address) const override {
    return LockedMachine()->pinned_memory.find(address) != nullptr;
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return PinnedAllocator::get();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    DeviceAllocator::get()->resize(storage, bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuardImpl);

[[maybe_unused]] const bool registered = [] {
  c10::SetAllocator(c10::kPrivateUse1, DeviceAllocator::get());
  at::setHostAllocator(c10::kPrivateUse1, PinnedAllocator::get());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  // A forked child frees tensors too, so it must not inherit the lock from another thread.
  const auto unlock = [] { LockedMachine::mutex.unlock(); };
  pthread_atfork([] { LockedMachine::mutex.lock(); }, unlock, unlock);
  return true;
}();

}  // namespace
}  // namespace sim
