#include "support/fork.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <thread>

#include "harness/forked_child.h"
#include "meshfuse/error.h"
#include "support/work_lock.h"

namespace meshfuse {
namespace {

TEST(Fork, NeverFindsDataHalfChangedWhateverTheOrderOfLocks) {
  ForkSafeMutex first, second, third;
  int begun = 0, finished = 0;
  std::atomic<int> delayed = 0;
  const std::jthread nesting([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      const std::scoped_lock outer(second);
      ++begun;
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      const std::scoped_lock inner(first, third);
      const ForkDelay delay;
      ++finished;
    }
  });
  const std::jthread delaying([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const ForkDelay outer;
      ++delayed;
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      const ForkDelay inner;
      --delayed;
    }
  });
  for (int i = 0; i < 20; ++i) {
    ASSERT_TRUE(holds_in_forked_child([&] {
      const std::scoped_lock lock(first, second, third);
      const ForkDelay delay;
      return begun == finished && delayed == 0;
    }));
  }
}

TEST(Fork, LeavesTheChildAWorkLockThatAnotherThreadHolds) {
  WorkLock work;
  std::latch taken(1), forked(1);
  const std::jthread holder([&] {
    const std::scoped_lock lock(work);
    taken.count_down();
    forked.wait();
  });
  taken.wait();
  EXPECT_TRUE(holds_in_forked_child([&] {
    const std::scoped_lock lock(work);
    return true;
  }));
  forked.count_down();
}

TEST(WorkLock, AdmitsOneThreadAtATimeAndRefusesItsHolder) {
  WorkLock work;
  int count = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 50; ++i) {
        const std::scoped_lock lock(work);
        const int seen = count;
        std::this_thread::sleep_for(std::chrono::microseconds(10));
        count = seen + 1;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(count, 200);
  const std::scoped_lock lock(work);
  EXPECT_THROW(work.lock(), Error);
}

}  // namespace
}  // namespace meshfuse
