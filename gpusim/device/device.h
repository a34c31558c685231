// A `cuda` device for the CPU build of torch.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "driver/machine.h"

namespace gpusim {

StreamId current_stream();

// The host waits for the current stream, as torch.cuda.set_sync_debug_mode would see it.
void synchronize_for(const std::string& cause);

// A CPU tensor over the same memory. Other tensors come back as they are.
at::Tensor host_view(const at::Tensor& tensor);

// The CPU generator that draws a cuda generator's numbers.
at::Generator host_generator(const at::Generator& generator);

}  // namespace gpusim
