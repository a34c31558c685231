// The simulated machine's settings, and its streams and graphs.
//
// Work runs when it is submitted, so streams never overlap, except inside `concurrent_streams`.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace gpusim {

// The fields of gpusim.cards.Card, in their order.
struct Card {
  int64_t major, minor, num_sms, shared_bytes_per_block, shared_bytes_per_sm, threads_per_sm,
      programs_per_sm, memory_bytes, executes;
};

struct Machine {
  Card card;
  int num_gpus = 1;
  std::string omitted_opcode;
};
Machine& machine();

using StreamId = int64_t;
using Step = std::function<void()>;

struct Graph {
  std::vector<Step> steps;
  std::vector<std::shared_ptr<void>> pool;  // what was allocated during the capture
};

// Runs `step`, or records it if the stream is being captured.
void submit(StreamId stream, Step step);
// The same for a kernel. `prepare` is called each time it runs.
struct Launch;
void submit_kernel(StreamId stream, std::function<std::unique_ptr<Launch>()> prepare);

void begin_capture(StreamId stream);
std::unique_ptr<Graph> end_capture();
bool is_capturing(StreamId stream);
// A stream that waits for one that is being captured joins the capture.
void join_capture(StreamId stream);
// The host waits for one stream, or for all. That spoils a capture.
inline constexpr StreamId ALL_STREAMS = -1;
void synchronize(StreamId stream, const std::string& cause);

// Keeps memory that a capture, or a kernel that has not run yet, may use.
void note_allocation(StreamId stream, const std::shared_ptr<void>& memory);
void note_release(std::shared_ptr<void> memory);

// Kernels are queued between these two calls, and then all streams run at the same time.
void begin_concurrent_streams();
void end_concurrent_streams();

// A negative seed runs programs in order. With 0 resident programs, the card's limit applies.
void set_schedule(int64_t seed, int64_t max_resident);

// While it is on, each launch adds a line of JSON to the log.
void set_logging(bool is_on);
std::string take_log();

}  // namespace gpusim
