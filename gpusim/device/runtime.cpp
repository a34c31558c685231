// What torch asks of a backend: the current device, streams, events and generators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

#include "device/device.h"
#include "emulator/global_memory.h"

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

namespace gpusim {

c10::Allocator* pinned_allocator();

namespace {

enum SyncDebugMode { ALLOW, WARN, RAISE };
std::atomic<int64_t> sync_debug_mode = ALLOW;

thread_local DeviceIndex current_device = 0;
thread_local std::array<StreamId, 64> current_streams{};

DeviceIndex index_of(Device device) {
  DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < machine().num_gpus, "CUDA error: invalid device ordinal");
  return index;
}

Stream stream_on(Device device, StreamId id) {
  return Stream(Stream::UNSAFE, {c10::kCUDA, index_of(device)}, id);
}

struct Event {
  bool is_in_capture;
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return machine().num_gpus; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, std::exchange(current_device, index_of(device))};
  }

  Stream getStream(Device device) const override {
    return stream_on(device, current_streams[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> latest = 0;
    return stream_on(device, ++latest);
  }
  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(),
                     std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  bool queryStream(const Stream&) const override { return true; }
  // Not marked override, since torch 2.11 has no such method.
  bool isStreamCapturing(const Stream& stream) const { return is_capturing(stream.id()); }
  void synchronizeStream(const Stream&) const override { synchronize_for("Stream.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override {
    synchronize(ALL_STREAMS, "torch.cuda.synchronize");
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    destroyEvent(std::exchange(*event, new Event{is_capturing(stream.id())}), 0);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event && static_cast<Event*>(event)->is_in_capture) join_capture(stream.id());
  }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void* event) const override {
    if (event && static_cast<Event*>(event)->is_in_capture)
      synchronize(ALL_STREAMS, "Event.synchronize");
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct Generator : c10::GeneratorImpl {
  at::Generator host;

  Generator(DeviceIndex index, at::Generator host)
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        host(host) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    return new Generator(device().index(), host.clone());
  }
};

}  // namespace

StreamId current_stream() { return current_streams[current_device]; }

void synchronize_for(const std::string& cause) {
  synchronize(current_stream(), cause);
  TORCH_CHECK(sync_debug_mode != RAISE, "called a synchronizing CUDA operation (", cause, ")");
  if (sync_debug_mode == WARN) TORCH_WARN("called a synchronizing CUDA operation (", cause, ")");
}

at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found 'cpu'");
  return generator.get<Generator>()->host;
}

extern "C" int64_t gpusim_exchange_sync_debug_mode(int64_t mode) {
  return sync_debug_mode.exchange(mode);
}

}  // namespace gpusim

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return gpusim::machine().num_gpus; }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return gpusim::current_device; }
  DeviceIndex current_device() const override { return gpusim::current_device; }
  void deviceSynchronize(DeviceIndex index) const override {
    gpusim::Guard().synchronizeDevice(index);
  }
  Allocator* getCUDADeviceAllocator() const override { return c10::GetAllocator(kCUDA); }
  Allocator* getPinnedMemoryAllocator() const override { return gpusim::pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override {
    auto address = reinterpret_cast<uintptr_t>(data);
    gpusim::Extent extent = gpusim::extent_below(address);
    return extent.space == gpusim::Space::PinnedHost && extent.holds(address, 1);
  }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<gpusim::Generator>(gpusim::index_of({kCUDA, index}),
                                             detail::createCPUGenerator());
  }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    static auto shared_with_cpu =
        make_generator<gpusim::Generator>(0, detail::getDefaultCPUGenerator());
    return shared_with_cpu;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
