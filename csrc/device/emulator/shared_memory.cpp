#include "device/emulator/shared_memory.h"

#include <fmt/core.h>

#include <bit>

namespace meshfuse::emulator {

SharedMemory::SharedMemory(int bytes)
    : bytes_(bytes), data_((bytes + kWidest - 1) / kWidest), histories_(data_.size()) {}

std::optional<std::string> SharedMemory::prepare(int byte, int bytes) {
  if (bytes > kWidest) return fmt::format("is wider than the {} bytes that shared memory allows", kWidest);
  if (byte < 0 || byte > bytes_ - bytes)
    return fmt::format("is out of bounds: the block has {} bytes", bytes_);
  if ((byte & (bytes - 1)) != 0) return "is misaligned";
  if (const int granule = std::countr_zero(static_cast<unsigned>(bytes)); granule < granule_) {
    std::vector<History> finer(histories_.size() << (granule_ - granule));
    for (size_t i = 0; i < finer.size(); ++i) finer[i] = histories_[i >> (granule_ - granule)];
    histories_ = std::move(finer);
    granule_ = granule;
  }
  return std::nullopt;
}

std::optional<std::string> SharedMemory::load(int thread, int byte, int bytes) {
  if (auto problem = prepare(byte, bytes)) return problem;
  const auto reader = static_cast<std::int16_t>(thread);
  for (int i = byte >> granule_; i < (byte + bytes) >> granule_; ++i) {
    History& history = histories_[i];
    if (history.written < first_epoch_) {
      return "reads unwritten memory, or races with a later store: is a barrier missing?";
    }
    if (history.written == epoch_ && history.writer != thread) {
      return fmt::format("races with a store by thread {}: is a barrier missing?", history.writer);
    }
    if (history.read != epoch_) history.readers = {reader, reader};
    if (history.readers[0] != reader) history.readers[1] = reader;
    history.read = epoch_;
  }
  return std::nullopt;
}

std::optional<std::string> SharedMemory::store(int thread, int byte, int bytes) {
  if (auto problem = prepare(byte, bytes)) return problem;
  for (int i = byte >> granule_; i < (byte + bytes) >> granule_; ++i) {
    History& history = histories_[i];
    if (history.written == epoch_ && history.writer != thread) {
      return fmt::format("races with a store by thread {}: is a barrier missing?", history.writer);
    }
    const int reader = history.readers[history.readers[0] == thread ? 1 : 0];
    if (history.read == epoch_ && reader != thread) {
      return fmt::format("races with a load by thread {}: is a barrier missing?", reader);
    }
    history.written = epoch_;
    history.writer = static_cast<std::int16_t>(thread);
  }
  return std::nullopt;
}

}  // namespace meshfuse::emulator
