// The stand-in for libcuda: whether a timing would be fair on a real GPU. It goes by the order of one
// thread's calls, and so gives the same answer however fast the emulator is.
#include <algorithm>
#include <utility>
#include <vector>

#include "stand_ins/driver_state.h"

namespace stand_in {
namespace {

struct History {
  bool launched_since_wait = false, timing_since_wait = false, next_launch_is_first_timed = false;
  std::int64_t bytes_touched = 0;
  std::map<const std::byte*, std::int64_t> last_touched;  ///< `bytes_touched` at that time, by allocation
};
thread_local History history;

}  // namespace

void note_launch(std::span<void* const> arguments) {
  const bool first_timed = std::exchange(history.next_launch_is_first_timed, false);
  history.launched_since_wait = true;
  std::vector<const std::byte*> allocations;
  const std::int64_t before = history.bytes_touched;
  for (void* argument : arguments) {
    const meshfuse::ParameterBounds bounds = translate(argument);
    if (bounds.end == 0) continue;
    allocations.push_back(static_cast<const std::byte*>(argument) + bounds.begin);
    history.bytes_touched += bounds.end - bounds.begin;
  }
  const auto is_cached = [&](const std::byte* allocation) {
    const auto found = history.last_touched.find(allocation);
    return found != history.last_touched.end() && before - found->second < kCacheBytes;
  };
  if (first_timed && std::ranges::any_of(allocations, is_cached)) ++stand_in_counts.timings_with_a_warm_cache;
  for (const std::byte* allocation : allocations) history.last_touched[allocation] = history.bytes_touched;
}

void note_timed_event() {
  if (std::exchange(history.timing_since_wait, true)) return;
  history.next_launch_is_first_timed = true;
  if (!history.launched_since_wait) ++stand_in_counts.timings_on_an_idle_stream;
}

void note_wait() {
  history.launched_since_wait = history.timing_since_wait = history.next_launch_is_first_timed = false;
}

}  // namespace stand_in
