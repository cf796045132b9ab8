#pragma once

#include <mutex>

// A forked child has only the thread that forked. Whatever another thread had locked would stay locked for
// good, and whatever it was changing would stay half changed. Each lock is therefore one of three kinds:
//
//   ForkSafeMutex  guards data for a moment         fork() waits until it is free
//   ForkDelay      covers locks that are not ours   fork() waits until the scope ends
//   WorkLock       is held during slow work         fork() goes ahead, and the child finds it free
//
// Since fork() waits for the first two, their holders must not wait for the application or for another rank.
namespace meshfuse {

class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;

 private:
  friend class ForkHandlers;
  ForkSafeMutex *previous_ = nullptr, *next_ = nullptr;  ///< in the list of all that exist
};

/// Holds back fork() on other threads. It goes around the dynamic loader, NVRTC, the first use of a
/// function's static, and changes to data that only a WorkLock guards. Scopes may nest.
class ForkDelay {
 public:
  ForkDelay();
  ~ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;

  static bool held_by_this_thread();
};

}  // namespace meshfuse
