#include "emulator/shared_memory.h"

#include <bit>
#include <cstring>

#include "emulator/fault.h"

namespace gpusim {
namespace {

bool is_warp(Agent agent) { return agent < CP_ASYNC_QUEUES; }
bool is_in_async_proxy(Agent agent) { return agent >= TMA_STORE_QUEUES; }

[[noreturn]] void report_race(uint32_t address, const char* verb, Access earlier, const char* did) {
  auto report = [&](const std::string& agent, const char* missing) {
    fail("shared memory race: this ", verb, " byte ", address - SharedMemory::BASE, ", which ",
         agent, " ", did, ", with no ", missing, " in between");
  };
  Agent agent = earlier.agent;
  if (agent >= TMA_LOADS_BY_MBARRIER) report("a TMA load", "mbarrier wait");
  if (agent >= WGMMA_QUEUES)
    report(text_of("a wgmma of warp group ", agent - WGMMA_QUEUES), "wait and barrier");
  if (agent >= TMA_STORE_QUEUES)
    report(text_of("a TMA store of warp ", agent - TMA_STORE_QUEUES), "wait and barrier");
  if (agent >= CP_ASYNC_QUEUES)
    report(text_of("a cp.async of warp ", agent - CP_ASYNC_QUEUES), "wait and barrier");
  report(text_of("warp ", agent), "barrier");
  __builtin_unreachable();
}

void check_all_are_over(const std::vector<Access>& earlier, const char* did, uint32_t address,
                        const char* verb, const Knowledge& knowledge) {
  for (Access access : earlier)
    if (!knowledge.seen.covers(access)) report_race(address, verb, access, did);
}

void keep_latest(std::vector<Access>& accesses, Access access) {
  auto own = std::ranges::find(accesses, access.agent, &Access::agent);
  if (own == accesses.end())
    accesses.push_back(access);
  else
    *own = access;
}

}  // namespace

void SharedMemory::reset(size_t bytes) {
  data_.assign(bytes, 0xff);  // NaN in every float type
  lines_.resize(std::max(lines_.size(), bytes / LINE_BYTES + 1));
  ++generation_;
}

SharedMemory::Line& SharedMemory::line_for(uint32_t address, uint32_t bytes) {
  if (address < BASE || uint64_t(address - BASE) + bytes > data_.size())
    fail("shared memory access out of bounds: ", bytes, " bytes at ", int32_t(address - BASE),
         ", of ", data_.size());
  if (address & (bytes - 1)) fail("misaligned shared memory access of ", bytes, " bytes");
  Line& line = lines_[(address - BASE) / LINE_BYTES];
  if (line.generation != generation_) {
    line.generation = generation_;
    line.cell_bytes = LINE_BYTES;
    if (line.cells.empty()) line.cells.resize(1);
    line.cells[0].write = {};
    line.cells[0].reads.clear();
    line.cells[0].atomics.clear();
  }
  if (bytes < line.cell_bytes) {
    size_t count = LINE_BYTES / bytes, parts = line.cell_bytes / bytes;
    line.cells.resize(std::max(line.cells.size(), count));
    while (--count) line.cells[count] = line.cells[count / parts];
    line.cell_bytes = bytes;
  }
  return line;
}

const uint8_t* SharedMemory::read(uint32_t address, uint32_t bytes, Access access,
                                  const Knowledge& knowledge) {
  Line& line = line_for(address, bytes);
  History* cell = &line.cells[address % LINE_BYTES >> std::countr_zero(line.cell_bytes)];
  for (uint32_t at = address; at < address + bytes; at += line.cell_bytes, ++cell) {
    if (!knowledge.seen.covers(cell->write)) {
      bool has_own_copy = is_warp(access.agent) && cell->rewriters >> access.agent & 1;
      if (!has_own_copy) report_race(at, "reads", cell->write, "writes");
    }
    if (is_in_async_proxy(access.agent) && !is_in_async_proxy(cell->write.agent) &&
        !knowledge.fenced.covers(cell->write))
      fail("missing proxy fence: this reads byte ", at - BASE, " of shared memory, which ",
           is_warp(cell->write.agent) ? "warp " : "a cp.async of warp ",
           cell->write.agent % CP_ASYNC_QUEUES, " wrote, with no fence.proxy.async in between");
    check_all_are_over(cell->atomics, "updates", at, "reads", knowledge);
    keep_latest(cell->reads, access);
  }
  return &data_[address - BASE];
}

void SharedMemory::write(uint32_t address, const void* data, uint32_t bytes, Access access,
                         const Knowledge& knowledge) {
  Line& line = line_for(address, bytes);
  History* cell = &line.cells[address % LINE_BYTES >> std::countr_zero(line.cell_bytes)];
  for (uint32_t offset = 0; offset < bytes; offset += line.cell_bytes, ++cell) {
    uint32_t at = address + offset;
    if (!knowledge.seen.covers(cell->write)) {
      // Where a layout gives several threads the same element, Triton lets all of them store it.
      if (std::memcmp(&data_[at - BASE], static_cast<const char*>(data) + offset, line.cell_bytes))
        report_race(at, "writes", cell->write, "writes");
      if (is_warp(access.agent)) cell->rewriters |= 1u << access.agent;
      continue;
    }
    check_all_are_over(cell->reads, "reads", at, "writes", knowledge);
    check_all_are_over(cell->atomics, "updates", at, "writes", knowledge);
    cell->write = access;
    cell->rewriters = 0;
    cell->reads.clear();
    cell->atomics.clear();
  }
  std::memcpy(&data_[address - BASE], data, bytes);
}

uint8_t* SharedMemory::update(uint32_t address, uint32_t bytes, Access access,
                              const Knowledge& knowledge) {
  Line& line = line_for(address, bytes);
  History* cell = &line.cells[address % LINE_BYTES >> std::countr_zero(line.cell_bytes)];
  for (uint32_t at = address; at < address + bytes; at += line.cell_bytes, ++cell) {
    if (!knowledge.seen.covers(cell->write)) report_race(at, "updates", cell->write, "writes");
    check_all_are_over(cell->reads, "reads", at, "updates", knowledge);
    keep_latest(cell->atomics, access);
  }
  return &data_[address - BASE];
}

}  // namespace gpusim
