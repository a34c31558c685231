// The part of libcuda that loads and launches kernels, with the limits that a card enforces.
#include <cstring>
#include <mutex>

#include "driver/cubin.h"
#include "driver/errors.h"
#include "driver/machine.h"
#include "emulator/program.h"
#include "emulator/tensor_map.h"

using namespace gpusim;

namespace {

constexpr int REGISTERS_PER_SM = 65536, MAX_THREADS = 1024, SHARED_BYTES_WITHOUT_OPT_IN = 48 << 10;

// A module, and also its one function.
struct Function {
  Cubin cubin;
  int64_t max_shared_bytes = SHARED_BYTES_WITHOUT_OPT_IN;
  std::map<std::string, std::shared_ptr<Kernel>> kernels;  // by the opcode that each omits
  std::mutex mutex;

  std::shared_ptr<Kernel> kernel() {
    std::lock_guard lock(mutex);
    const std::string& omitted = machine().omitted_opcode;
    if (kernels.contains(omitted)) return kernels[omitted];
    Ptx ptx = parse_ptx(cubin.ptx);
    if (!machine().card.executes) ptx.statements.clear();
    return kernels[omitted] = std::make_shared<Kernel>(std::move(ptx), omitted);
  }

  // Registers go out to whole warps, 8 per thread at a time.
  int threads_by_registers() const {
    return REGISTERS_PER_SM / ((std::max(cubin.registers, 1) + 7) / 8 * 8) / LANES * LANES;
  }
  int max_threads() const { return std::min(threads_by_registers(), MAX_THREADS); }

  size_t max_resident(int64_t threads, int64_t shared_bytes) const {
    const Card& card = machine().card;
    int64_t reserved = card.shared_bytes_per_sm - card.shared_bytes_per_block;
    return card.num_sms *
           std::min({card.programs_per_sm, card.threads_per_sm / threads,
                     threads_by_registers() / threads,
                     card.shared_bytes_per_sm / std::max<int64_t>(shared_bytes + reserved, 1)});
  }
};

Function& function_of(void* handle) { return *static_cast<Function*>(handle); }

void check_at_most(const char* what, int64_t value, int64_t most) {
  if (value < 0 || value > most)
    fail("the launch has ", value, " ", what, ", past the limit of ", most);
}

void check_attribute(const CUlaunchAttribute& attribute, const Launch& launch) {
  if (attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
    check_at_most("programs that must run together", launch.num_programs(), launch.max_resident);
  else if (attribute.id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
    fail("clusters, and launch attribute ", int(attribute.id), ", are not implemented");
  else if (machine().card.major < 9)
    fail("programmatic dependent launch needs sm_90 or later");
}

Launch checked_launch(const CUlaunchConfig& config, Function& function) {
  std::shared_ptr<Kernel> kernel = function.kernel();
  uint32_t threads = config.blockDimX * config.blockDimY * config.blockDimZ;
  check_at_most("programs along x", config.gridDimX, INT32_MAX);
  check_at_most("programs along y", config.gridDimY, 65535);
  check_at_most("programs along z", config.gridDimZ, 65535);
  check_at_most("threads", threads, function.max_threads());
  check_at_most("bytes of shared memory", config.sharedMemBytes, function.max_shared_bytes);
  check_at_most("bytes of parameters", kernel->ptx.parameters.bytes, 32764);
  if (int(threads) != kernel->ptx.threads)
    fail("the launch has ", threads, " threads, and the kernel requires ", kernel->ptx.threads);
  Launch launch{kernel,
                {config.gridDimX, config.gridDimY, config.gridDimZ},
                threads,
                config.sharedMemBytes,
                function.max_resident(threads, config.sharedMemBytes)};
  if (!launch.num_programs()) fail("the launch has no programs");
  for (unsigned index = 0; index < config.numAttrs; ++index)
    check_attribute(config.attrs[index], launch);
  return launch;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return guarded([&] { *module = reinterpret_cast<CUmodule>(new Function{Cubin(image)}); });
}

CUresult cuModuleUnload(CUmodule module) {
  delete &function_of(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return guarded([&] { function_of(module).kernel(); });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  const Function& function = function_of(handle);
  return guarded([&] {
    if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS)
      *value = function.cubin.registers;
    else if (attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)
      *value = function.cubin.stack_bytes;
    else if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
      *value = function.max_threads();
    else if (attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
      *value = 0;  // Triton's is dynamic
    else
      fail("function attribute ", int(attribute), " is not implemented");
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return guarded([&] {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      fail("function attribute ", int(attribute), " is not implemented");
    check_at_most("bytes of shared memory", value, machine().card.shared_bytes_per_block);
    function_of(handle).max_shared_bytes = value;
  });
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments,
                          void**) {
  return guarded([&] {
    Launch launch = checked_launch(*config, function_of(handle));
    const Layout& layout = launch.kernel->ptx.parameters;
    launch.parameters = allocate(layout.bytes, Space::PinnedHost);
    for (const Variable& parameter : layout.variables)
      std::memcpy(static_cast<char*>(launch.parameters.get()) + parameter.offset, *arguments++,
                  parameter.bytes);
    submit_kernel(reinterpret_cast<StreamId>(config->hStream),
                  [=] { return std::make_unique<Launch>(launch); });
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* opaque, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return guarded([&] {
    // The driver and PTX number three of the float types differently.
    uint32_t elemtype = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT64       ? 9
                        : type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16    ? 10
                        : type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ ? 8
                                                                      : type;
    TensorMap map{.global_address = reinterpret_cast<uint64_t>(address),
                  .rank = rank - 1,
                  .elemtype = elemtype,
                  .swizzle_mode = swizzle,
                  .interleave_layout = interleave,
                  .fill_mode = fill};
    for (uint32_t dim = 0; dim < std::min(rank, 5u); ++dim) {
      map.global_dim[dim] = sizes[dim] >> 32 ? 0 : sizes[dim];
      map.box_dim[dim] = box[dim];
      map.element_stride[dim] = element_strides[dim];
      if (dim) map.global_stride[dim - 1] = strides[dim - 1];
    }
    map.check();
    std::memcpy(opaque, &map, sizeof map);
  });
}
