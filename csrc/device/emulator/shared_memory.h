#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/target.h"

namespace meshfuse::emulator {

/// One block's shared memory, and who has touched each part of it since the last barrier.
class SharedMemory {
 public:
  explicit SharedMemory(int bytes);

  /// Forgets all contents.
  void start_block() { first_epoch_ = ++epoch_; }
  void pass_barrier() { ++epoch_; }

  /// These record an access by `thread`, and say what is wrong with it.
  std::optional<std::string> load(int thread, int byte, int bytes);
  std::optional<std::string> store(int thread, int byte, int bytes);
  void* at(int byte) { return reinterpret_cast<std::byte*>(data_.data()) + byte; }

 private:
  static constexpr int kWidest = kMaxSharedVectorBytes;
  struct alignas(kWidest) Vector {
    std::array<std::byte, kWidest> bytes;
  };
  struct History {
    std::uint64_t written = 0, read = 0;  ///< epochs
    std::int16_t writer = 0;
    std::array<std::int16_t, 2> readers{};  ///< two different ones, where there were several
  };

  std::optional<std::string> prepare(int byte, int bytes);

  int bytes_;
  std::vector<Vector> data_;
  /// Each History covers 2^granule_ bytes: the narrowest access so far.
  int granule_ = 4;
  std::vector<History> histories_;
  std::uint64_t epoch_ = 0, first_epoch_ = 0;
};

}  // namespace meshfuse::emulator
