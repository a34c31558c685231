#include "driver/cubin.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "emulator/fault.h"

namespace gpusim {
namespace {

std::string_view section(const char* image, std::string_view name) {
  auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header.e_shoff);
  const char* names = image + sections[header.e_shstrndx].sh_offset;
  for (auto* each = sections; each != sections + header.e_shnum; ++each)
    if (name == names + each->sh_name) return {image + each->sh_offset, each->sh_size};
  return {};
}

// .nv.info is a list of records: a format, a key, and a 16-bit value or the size of what follows.
int function_attribute(std::string_view info, char key) {
  constexpr char HAS_PAYLOAD = 4;
  while (!info.empty()) {
    uint16_t size = 0;
    if (info[0] == HAS_PAYLOAD) std::memcpy(&size, &info[2], sizeof size);
    struct {
      int32_t function, value;
    } payload;
    if (info[1] == key) return std::memcpy(&payload, &info[4], sizeof payload), payload.value;
    info.remove_prefix(4 + size);
  }
  return 0;
}

}  // namespace

Cubin::Cubin(const void* data) {
  constexpr char REGISTER_COUNT = 0x2f, STACK_SIZE = 0x12;
  auto* image = static_cast<const char*>(data);
  if (std::memcmp(image, ELFMAG, SELFMAG)) fail("the module is not a cubin");
  ptx = section(image, ".nv_debug_ptx_txt");
  if (ptx.empty()) fail("the cubin holds no PTX: unset TRITON_DISABLE_LINE_INFO");
  std::ranges::replace(ptx, '\0', '\n');
  registers = function_attribute(section(image, ".nv.info"), REGISTER_COUNT);
  stack_bytes = function_attribute(section(image, ".nv.info"), STACK_SIZE);
}

}  // namespace gpusim
