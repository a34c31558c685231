// The part of libcuda that describes the device. There is one context, which is always current.
#include <cstdlib>
#include <map>

#include "driver/errors.h"
#include "driver/machine.h"
#include "emulator/fault.h"
#include "emulator/global_memory.h"

using namespace gpusim;

CUresult cuGetErrorString(CUresult, const char** text) {
  return *text = last_error.c_str(), CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&machine());
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
CUresult cuCtxGetDevice(CUdevice* device) { return cuDeviceGet(device, 0); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }

// Triton uses these for printf's buffer alone.
CUresult cuCtxGetLimit(size_t*, CUlimit) {
  return guarded([] { fail("printf is not implemented"); });
}
CUresult cuCtxSetLimit(CUlimit limit, size_t size) { return cuCtxGetLimit(&size, limit); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const Card& card = machine().card;
  const std::map<CUdevice_attribute, int64_t> attributes{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, card.major},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, card.minor},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, card.num_sms},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, card.shared_bytes_per_block},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, card.shared_bytes_per_sm},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      // The simulator has no speed.
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 1},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 1}};
  return guarded([&] {
    if (!attributes.contains(attribute))
      fail("device attribute ", int(attribute), " is not implemented");
    *value = attributes.at(attribute);
  });
}

CUresult cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute attribute, CUdevice source,
                                 CUdevice target) {
  if (source == target) return CUDA_ERROR_INVALID_DEVICE;
  return guarded([&] {
    if (attribute != CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)
      fail("peer attribute ", int(attribute), " is not implemented");
    *value = !std::getenv("GPUSIM_PCIE");
  });
}

// Triton asks this of each pointer, to refuse CPU tensors.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  Extent extent = extent_below(pointer);
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER || !extent.holds(pointer, 1))
    return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = pointer;
  return CUDA_SUCCESS;
}
