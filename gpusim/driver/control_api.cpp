// What gpusim's Python calls, through ctypes. A result other than 0 is an error, as in libcuda.
#include "driver/errors.h"
#include "driver/machine.h"
#include "emulator/fault.h"
#include "emulator/global_memory.h"

using namespace gpusim;

extern "C" {

int gpusim_install(const Card* card, int64_t num_gpus) {
  return guarded([&] { machine() = {*card, int(num_gpus)}; });
}

int gpusim_set_schedule(int64_t seed, int64_t max_resident) {
  return guarded([&] { set_schedule(seed, max_resident); });
}

int gpusim_omit(const char* opcode) {
  return guarded([&] { machine().omitted_opcode = opcode; });
}
int gpusim_set_logging(int64_t is_on) {
  return guarded([&] { set_logging(is_on); });
}

int gpusim_take_log(const char** text) {
  static thread_local std::string log;
  return guarded([&] { *text = (log = take_log()).c_str(); });
}

int gpusim_memory_use(MemoryUse* use, int64_t resets_peak) {
  return guarded([&] { *use = device_memory_use(resets_peak); });
}

int gpusim_begin_concurrent_streams() { return guarded(begin_concurrent_streams); }
int gpusim_end_concurrent_streams() { return guarded(end_concurrent_streams); }

int gpusim_begin_capture(StreamId stream) {
  return guarded([&] { begin_capture(stream); });
}
int gpusim_end_capture(Graph** graph) {
  return guarded([&] { *graph = end_capture().release(); });
}
int gpusim_destroy_graph(Graph* graph) {
  return guarded([&] { delete graph; });
}

int gpusim_replay(const Graph* graph, StreamId stream) {
  return guarded([&] {
    for (const Step& step : graph->steps) submit(stream, step);
  });
}

// `callback` returns whether it failed.
int gpusim_submit(StreamId stream, int (*callback)()) {
  return guarded([&] {
    submit(stream, [=] {
      if (callback()) fail("a collective failed");
    });
  });
}

}  // extern "C"
