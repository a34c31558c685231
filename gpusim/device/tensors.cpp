// Memory for cuda tensors, and the ops that make or view them without computing anything.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "device/device.h"
#include "emulator/global_memory.h"

using at::Tensor;
using std::optional;

namespace gpusim {
namespace {

using Owner = std::shared_ptr<void>;

c10::Device current_device() { return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice(); }

c10::DataPtr data_pointer(Owner memory, c10::Device device) {
  auto release = [](void* owner) {
    note_release(std::move(*std::unique_ptr<Owner>(static_cast<Owner*>(owner))));
  };
  return {memory.get(), new Owner(memory), release, device};
}

// It caches nothing and rounds nothing up, so a tensor's last byte is its allocation's last.
struct Allocator : c10::DeviceAllocator {
  Space space;

  explicit Allocator(Space space) : space(space) {}

  c10::DataPtr allocate(size_t bytes) override {
    c10::Device device = space == Space::Device ? current_device() : c10::Device(c10::kCPU);
    if (!bytes) return {nullptr, device};
    Owner memory = bytes <= getMemoryInfo(0).first ? gpusim::allocate(bytes, space) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, memory, "CUDA out of memory. Tried to allocate ", bytes,
                     " bytes.");
    note_allocation(current_stream(), memory);
    return data_pointer(memory, device);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // All the simulated GPUs share one card's worth.
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    size_t total = machine().card.memory_bytes;
    return {total - device_memory_use().current, total};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    MemoryUse use = device_memory_use();
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = {int64_t(use.current), int64_t(use.peak)};
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex) override { device_memory_use(true); }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
};

Allocator* const device_allocator = new Allocator(Space::Device);
const c10::AllocatorRegisterer<c10::kCUDA> registered(device_allocator);
constexpr c10::DispatchKeySet ON_DEVICE(c10::DispatchKey::CUDA);

Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device> device, optional<bool> is_pinned,
             optional<at::MemoryFormat> format) {
  TORCH_CHECK(!is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_allocator, ON_DEVICE, c10::dtype_or_default(dtype),
                                   format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool> is_pinned) {
  TORCH_CHECK(!is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator, ON_DEVICE,
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef size,
                     optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(tensor.device());
  return at::native::resize_(tensor, size, format);
}

Tensor view_in(const Tensor& tensor, c10::DataPtr data, c10::DispatchKey key,
               c10::Allocator* allocator) {
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), allocator,
                       allocator != nullptr);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// A cuda tensor over a CPU tensor's memory, which other processes have mapped too.
Tensor peer_view(const Tensor& mapped) {
  const c10::Storage& storage = mapped.storage();
  Owner exposed = expose(storage.mutable_data(), storage.nbytes(), Space::Peer);
  Owner memory(exposed.get(), [storage, exposed](void*) {});
  return view_in(mapped, data_pointer(memory, current_device()), c10::DispatchKey::CUDA, nullptr);
}

}  // namespace

c10::Allocator* pinned_allocator() {
  static auto* allocator = new Allocator(Space::PinnedHost);
  return allocator;
}

Tensor host_view(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  auto release = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::DataPtr data(tensor.storage().mutable_data(), new c10::Storage(tensor.storage()), release,
                    c10::kCPU);
  return view_in(tensor, std::move(data), c10::DispatchKey::CPU, c10::GetAllocator(c10::kCPU));
}

TORCH_LIBRARY(gpusim, library) {
  library.def("host_view", host_view);
  library.def("peer_view", peer_view);
}

// torch's CPU kernels for these touch no data, so they serve any device.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage",
               static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("record_stream", [](Tensor&, at::Stream) {});
}

}  // namespace gpusim
