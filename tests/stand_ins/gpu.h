#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdio>
#include <functional>
#include <string>

#include "stand_ins/counts.h"

extern "C" __attribute__((visibility("default"))) stand_in::Counts stand_in_counts;

// The pretend GPUs behind the stand-in libraries. As on real ones, streams run on their own, the host
// cannot read device memory, and a fault is sticky.
#pragma GCC visibility push(default)
namespace stand_in {

/// The ordinal of the calling thread's context; -1 if it has none.
int current_gpu();

/// Appends to a stream, or to the graph that it is capturing. Work that throws faults the process's GPUs, and
/// so does work that races with another stream's.
/// A null stream is the default one of `gpu`.
CUresult enqueue(int gpu, CUstream stream, std::function<void()> work);

/// Calls `launch` with the stream now, or, if that is capturing, with a stream each time the graph is
/// launched.
CUresult at_each_launch(CUstream stream, std::function<CUresult(CUstream)> launch);

bool has_highest_priority(CUstream stream);

/// For a call that graph capture forbids, unless the thread has relaxed it. Breaks any such capture.
CUresult forbid_during_capture(const char* call);

/// Where the host finds this device memory. Throws unless it lies within one allocation.
std::byte* host_view(const void* memory, std::size_t bytes);
/// The same for work on a stream, which thereby says that it touches all of those bytes.
std::byte* view_to_read(const void* memory, std::size_t bytes);
std::byte* view_to_write(const void* memory, std::size_t bytes);

/// Throws unless kernels on `gpu` can reach the stream-ordered memory of `owner`.
void require_access_to_pool(int gpu, int owner);

/// Says which rule a call broke, and passes on the error that the real library would give.
template <typename Error>
Error broken(const std::string& rule, Error error) {
  std::fprintf(stderr, "stand-in: %s\n", rule.c_str());
  return error;
}

}  // namespace stand_in
#pragma GCC visibility pop
