#include "driver/machine.h"

#include <mutex>
#include <set>
#include <utility>

#include "emulator/scheduler.h"

namespace gpusim {
namespace {

struct Capture {
  std::unique_ptr<Graph> graph = std::make_unique<Graph>();
  std::set<StreamId> streams;
  std::string failure;
};

struct Queued {
  std::map<StreamId, std::vector<std::unique_ptr<Launch>>> launches;
  std::vector<std::shared_ptr<void>> released;
};

struct State {
  // Autograd works on a thread of its own. No step runs under this lock, since one may need the
  // GIL.
  std::mutex mutex;
  std::optional<Capture> capture;
  std::optional<Queued> queued;
  std::mutex emulator_mutex;
  Schedule schedule;
  std::optional<std::string> log;
};

// Never destroyed, since tensors are still freed while the process exits.
State& state = *new State;

void log_launch(const Launch& launch) {
  std::string traffic;
  for (const auto& [extent, loaded, stored] : launch.memory.traffic())
    traffic +=
        text_of(traffic.empty() ? "" : ",", '[', extent.begin, ',', loaded, ',', stored, ']');
  auto [x, y, z] = launch.grid;
  *state.log +=
      text_of("[\"", launch.kernel->ptx.name, "\",[", x, ',', y, ',', z, "],[", traffic, "]]\n");
}

void run(const std::vector<std::vector<Launch*>>& streams) {
  std::lock_guard lock(state.emulator_mutex);
  if (machine().card.executes) run_streams(streams, state.schedule);
  for (const auto& launches : streams)
    for (const Launch* launch : launches)
      if (state.log) log_launch(*launch);
}

bool is_captured(StreamId stream) {
  return state.capture && (stream == ALL_STREAMS || state.capture->streams.contains(stream));
}

}  // namespace

Machine& machine() {
  static Machine instance;
  return instance;
}

void submit(StreamId stream, Step step) {
  {
    std::lock_guard lock(state.mutex);
    if (is_captured(stream)) return state.capture->graph->steps.push_back(std::move(step));
    if (state.queued && state.queued->launches.contains(stream))
      fail("inside concurrent_streams, only a kernel can follow a kernel on its stream");
  }
  step();
}

void submit_kernel(StreamId stream, std::function<std::unique_ptr<Launch>()> prepare) {
  {
    std::lock_guard lock(state.mutex);
    if (state.queued && !is_captured(stream))
      return state.queued->launches[stream].push_back(prepare());
  }
  submit(stream, [=] { run({{prepare().get()}}); });
}

void begin_capture(StreamId stream) {
  std::lock_guard lock(state.mutex);
  if (state.capture) fail("a second capture at the same time is not implemented");
  if (!stream) fail("CUDA graphs must be captured on a non-default stream");
  state.capture.emplace().streams.insert(stream);
}

std::unique_ptr<Graph> end_capture() {
  std::unique_lock lock(state.mutex);
  std::optional<Capture> capture = std::exchange(state.capture, std::nullopt);
  lock.unlock();
  if (!capture) fail("no capture is under way");
  if (!capture->failure.empty())
    fail("CUDA error: operation failed due to a previous error during capture (", capture->failure,
         ")");
  return std::move(capture->graph);
}

bool is_capturing(StreamId stream) {
  std::lock_guard lock(state.mutex);
  return is_captured(stream);
}

void join_capture(StreamId stream) {
  std::lock_guard lock(state.mutex);
  if (state.capture) state.capture->streams.insert(stream);
}

void synchronize(StreamId stream, const std::string& cause) {
  std::lock_guard lock(state.mutex);
  if (!is_captured(stream)) return;
  state.capture->failure = cause + " waits for the device";
  fail("CUDA error: operation not permitted when stream is capturing (", state.capture->failure,
       ")");
}

void note_allocation(StreamId stream, const std::shared_ptr<void>& memory) {
  std::lock_guard lock(state.mutex);
  if (is_captured(stream)) state.capture->graph->pool.push_back(memory);
}

void note_release(std::shared_ptr<void> memory) {
  std::lock_guard lock(state.mutex);
  if (state.queued) state.queued->released.push_back(std::move(memory));
}

void begin_concurrent_streams() {
  std::lock_guard lock(state.mutex);
  if (state.queued) fail("concurrent_streams can't be nested");
  state.queued.emplace();
}

void end_concurrent_streams() {
  std::unique_lock lock(state.mutex);
  Queued queued = std::exchange(state.queued, std::nullopt).value();
  lock.unlock();
  std::vector<std::vector<Launch*>> streams;
  for (const auto& [_, launches] : queued.launches) {
    streams.emplace_back();
    for (const auto& launch : launches) streams.back().push_back(launch.get());
  }
  run(streams);
}

void set_schedule(int64_t seed, int64_t max_resident) {
  std::lock_guard lock(state.emulator_mutex);
  state.schedule = {};
  if (seed >= 0) state.schedule.random.emplace(seed);
  if (max_resident) state.schedule.max_resident = max_resident;
}

void set_logging(bool is_on) {
  std::lock_guard lock(state.emulator_mutex);
  state.log = is_on ? std::optional(state.log.value_or("")) : std::nullopt;
}

std::string take_log() {
  std::lock_guard lock(state.emulator_mutex);
  return state.log ? std::exchange(*state.log, "") : "";
}

}  // namespace gpusim
