#include "comm/side_channel.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "support/check.h"

namespace meshfuse {

std::vector<std::string> gather_blobs(std::string_view bytes, const GatherEqual& gather_equal) {
  const std::uint64_t own_length = bytes.size();
  const std::string packed = gather_equal({reinterpret_cast<const char*>(&own_length), sizeof own_length});
  std::vector<std::uint64_t> lengths(packed.size() / sizeof own_length);
  std::memcpy(lengths.data(), packed.data(), packed.size());

  std::string padded(bytes);
  padded.resize(std::ranges::max(lengths));
  const std::string all = padded.empty() ? "" : gather_equal(padded);
  std::vector<std::string> blobs;
  blobs.reserve(lengths.size());
  for (const std::uint64_t length : lengths)
    blobs.push_back(all.substr(blobs.size() * padded.size(), length));
  return blobs;
}

std::string greeting(const Device& device) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{}{}", device.kind() == DeviceKind::Cuda ? 'G' : 'E', host.data());
}

std::vector<int> nodes_of(std::span<const std::string> greetings) {
  const auto device_in = [](const std::string& text) {
    return text.starts_with('G') ? "a GPU" : "the emulator";
  };
  std::map<std::string_view, int> numbers;
  std::vector<int> nodes;
  for (const std::string& text : greetings) {
    if (text[0] != greetings[0][0]) {
      fail("rank 0 runs on {}, but rank {} on {}", device_in(greetings[0]), nodes.size(), device_in(text));
    }
    nodes.push_back(numbers.emplace(text, static_cast<int>(numbers.size())).first->second);
  }
  return nodes;
}

}  // namespace meshfuse
