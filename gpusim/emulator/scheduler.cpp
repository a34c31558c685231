#include "emulator/scheduler.h"

#include <numeric>
#include <thread>

namespace gpusim {
namespace {

constexpr int LONGEST_SLICE = 4096;  // instructions
constexpr int LONGEST_BURST = 256;   // turns, in each of which every warp gets one slice
constexpr int TURNS_UNTIL_STUCK = 1024;

class Scheduler {
 public:
  Scheduler(const std::vector<std::vector<Launch*>>& streams, Schedule& schedule)
      : schedule_(schedule) {
    for (const auto& launches : streams) streams_.push_back({{launches.begin(), launches.end()}});
  }

  void run() {
    while (admit() || !residents_.empty()) {
      size_t chosen = schedule_.random ? (*schedule_.random)() % residents_.size() : 0;
      Resident resident = std::move(residents_[chosen]);
      residents_.erase(residents_.begin() + chosen);
      for (int turns = up_to(LONGEST_BURST); turns && take_turn(resident); --turns) {
      }
      if (resident.program->is_finished()) {
        retire(std::move(resident));
      } else {
        residents_.push_back(std::move(resident));
        check_progress();
      }
    }
  }

 private:
  struct Stream {
    std::deque<Launch*> launches;
    std::vector<size_t> unstarted;  // of the first launch; the next is last
    size_t num_resident = 0;
  };

  struct Resident {
    std::unique_ptr<Program> program;
    Stream* stream;
    int idle_turns = 0;       // in a row, in which its warps only spun or waited
    uint64_t idle_since = 0;  // in `global_changes`
  };

  // Spread evenly over the powers of two, so that some programs get far ahead of others.
  int up_to(int most) {
    if (!schedule_.random) return most;
    auto& random = *schedule_.random;
    return 1 + random() % (1 << random() % std::bit_width(unsigned(most)));
  }

  bool has_room(const Stream& stream) const {
    if (stream.launches.empty() || (stream.unstarted.empty() && stream.num_resident)) return false;
    return stream.num_resident < std::min(stream.launches[0]->max_resident, schedule_.max_resident);
  }

  // Starts one more program in each stream that has room for it.
  bool admit() {
    size_t before = residents_.size();
    for (Stream& stream : streams_) {
      if (!has_room(stream)) continue;
      Launch& launch = *stream.launches[0];
      if (stream.unstarted.empty()) {
        stream.unstarted.resize(launch.num_programs());
        std::iota(stream.unstarted.rbegin(), stream.unstarted.rend(), 0);
        if (schedule_.random) std::ranges::shuffle(stream.unstarted, *schedule_.random);
      }
      if (spare_programs().empty()) spare_programs().push_back(std::make_unique<Program>());
      residents_.push_back({std::move(spare_programs().back()), &stream});
      spare_programs().pop_back();
      residents_.back().program->start(launch, stream.unstarted.back());
      stream.unstarted.pop_back();
      ++stream.num_resident;
    }
    return residents_.size() > before;
  }

  void retire(Resident resident) {
    Stream& stream = *resident.stream;
    if (--stream.num_resident == 0 && stream.unstarted.empty()) stream.launches.pop_front();
    if (spare_programs().size() < 16) spare_programs().push_back(std::move(resident.program));
    ++global_changes;
  }

  // Whether the program wants another turn.
  bool take_turn(Resident& resident) {
    std::vector<Warp>& warps = resident.program->warps;
    std::array<uint8_t, 32> order;
    std::iota(order.begin(), order.end(), 0);
    if (schedule_.random) std::shuffle(&order[0], &order[0] + warps.size(), *schedule_.random);

    bool has_advanced = false, has_worked = false, has_yielded = false;
    for (size_t position = 0; position < warps.size(); ++position) {
      Warp& warp = warps[order[position]];
      Warp::Slice slice = warp.run(up_to(LONGEST_SLICE));
      has_advanced |= slice.has_advanced;
      has_worked |= slice.has_advanced && !warp.spin.is_spinning();
      has_yielded |= slice.has_yielded;
    }
    if (!has_advanced) report_deadlock(*resident.program, "its warps all wait for one another");
    if (has_worked || resident.idle_since != global_changes)
      resident.idle_turns = 0;
    else
      resident.idle_turns = std::min(resident.idle_turns + 1, TURNS_UNTIL_STUCK);
    resident.idle_since = global_changes;
    is_polling_ = has_yielded;
    return !resident.program->is_finished() && (!has_yielded || schedule_.random);
  }

  void check_progress() {
    const Program& program = *residents_.back().program;
    if (is_polling_ && program.launch->memory.has_touched_a_peer())
      return std::this_thread::yield();  // another process may end the wait
    auto is_stuck = [](const Resident& each) {
      return each.idle_turns == TURNS_UNTIL_STUCK && each.idle_since == global_changes &&
             !each.program->launch->memory.has_touched_a_peer();
    };
    if (!std::ranges::all_of(residents_, is_stuck)) return;
    if (std::ranges::any_of(streams_, [&](const Stream& each) { return has_room(each); })) return;
    report_deadlock(program, text_of("all ", residents_.size(), " resident programs spin, and ",
                                     residents_.back().stream->unstarted.size(), " can't start"));
  }

  [[noreturn]] static void report_deadlock(const Program& program, const std::string& cause) {
    std::string places;
    int last_pc = -1;
    for (const Warp& warp : program.warps) {
      if (warp.is_finished() || warp.pc == last_pc) continue;
      places += "\n  " + warp.describe();
      last_pc = warp.pc;
    }
    fail("deadlock in ", program.describe(), ": ", cause, places);
  }

  static std::vector<std::unique_ptr<Program>>& spare_programs() {
    static auto& spares = *new std::vector<std::unique_ptr<Program>>;
    return spares;
  }

  Schedule& schedule_;
  std::vector<Stream> streams_;
  std::deque<Resident> residents_;
  bool is_polling_ = false;
};

}  // namespace

void run_streams(const std::vector<std::vector<Launch*>>& streams, Schedule& schedule) {
  Scheduler(streams, schedule).run();
}

}  // namespace gpusim
