// No exception can cross a C interface. It becomes an error code, and cuGetErrorString tells it.
#pragma once

#include <cuda.h>

#include <string>

namespace gpusim {

inline thread_local std::string last_error;

template <class Function>
CUresult guarded(Function function) {
  try {
    function();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    last_error = std::string(error.what()).substr(0, 900);  // Triton has room for 1,024 bytes
    return CUDA_ERROR_LAUNCH_FAILED;
  }
}

}  // namespace gpusim
