// The format: the header's length as 8 little-endian bytes, a JSON header, and the tensors' bytes.

#include "safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <istream>
#include <nlohmann/json.hpp>

#include "refuse.h"

namespace meshfuse::command {
namespace {

using nlohmann::json;
using std::uint64_t;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = uint64_t{16} << 20;
constexpr std::ptrdiff_t kMaxHeaderBrackets = 1'000'000;
constexpr size_t kLengthBytes = sizeof(uint64_t);

struct StoredType {
  DType dtype;
  std::string_view name;
};
constexpr std::array<StoredType, 12> kStoredTypes{{{DType::F64, "F64"},
                                                   {DType::F32, "F32"},
                                                   {DType::F16, "F16"},
                                                   {DType::BF16, "BF16"},
                                                   {DType::F8E4M3, "F8_E4M3"},
                                                   {DType::F8E5M2, "F8_E5M2"},
                                                   {DType::I64, "I64"},
                                                   {DType::I32, "I32"},
                                                   {DType::I16, "I16"},
                                                   {DType::I8, "I8"},
                                                   {DType::U8, "U8"},
                                                   {DType::Bool, "BOOL"}}};

bool is_utf8(const json& text) {
  return text.dump(-1, ' ', false, json::error_handler_t::ignore) ==
         text.dump(-1, ' ', false, json::error_handler_t::replace);
}

void read_at(std::istream& file, uint64_t position, void* target, uint64_t bytes) {
  file.seekg(static_cast<std::streamoff>(position));
  if (!file.read(static_cast<char*>(target), static_cast<std::streamsize>(bytes)))
    refuse("reading failed at byte {}", position);
}

std::vector<std::int64_t> counts_in(const json& entry, const char* key, const std::string& name) {
  const auto list = entry.find(key);
  const auto is_count = [](const json& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
  };
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_count)) {
    refuse("tensor '{}' needs \"{}\" as a list of integers that are not negative", name, key);
  }
  return list->get<std::vector<std::int64_t>>();
}

DType dtype_in(const json& entry, const std::string& name) {
  const auto given = entry.find("dtype");
  if (given == entry.end() || !given->is_string()) refuse("tensor '{}' has no dtype", name);
  const auto& spelled = given->get_ref<const std::string&>();
  const auto* type = std::ranges::find(kStoredTypes, spelled, &StoredType::name);
  if (type == kStoredTypes.end())
    refuse("tensor '{}' has dtype {}, which meshfuse lacks", name,
           json(spelled.substr(0, 20)).dump(-1, ' ', true, json::error_handler_t::replace));
  return type->dtype;
}

HostTensor read_tensor(std::istream& file, const json& entry, const std::string& name, uint64_t data_start,
                       uint64_t file_bytes) {
  HostTensor tensor{dtype_in(entry, name), counts_in(entry, "shape", name), {}};
  const std::vector<std::int64_t> range = counts_in(entry, "data_offsets", name);
  if (range.size() != 2 || range[0] > range[1])
    refuse("tensor '{}' needs \"data_offsets\" as [begin, end]", name);
  if (data_start + range[1] > file_bytes)
    refuse("tensor '{}' ends past the end of the file, which may have been cut short", name);
  double elements = 1;
  for (const std::int64_t extent : tensor.shape) elements *= static_cast<double>(extent);
  if (elements > 0x1p56) refuse("tensor '{}' has a shape that overflows the limit of 2^56 elements", name);
  const std::int64_t bytes = tensor.element_count() * size_of(tensor.dtype);
  if (range[1] - range[0] != bytes)
    refuse("tensor '{}' has {} bytes, and its dtype and shape need {}", name, range[1] - range[0], bytes);
  tensor.bytes.resize(bytes);
  read_at(file, data_start + range[0], tensor.bytes.data(), bytes);
  if (tensor.dtype == DType::Bool) {
    for (std::byte& truth : tensor.bytes) truth = std::min(truth, std::byte{1});
  }
  return tensor;
}

}  // namespace

HostTensors read_safetensors(std::istream& file, std::span<const std::string> names) {
  const std::streamoff end = file.seekg(0, std::ios::end).tellg();
  if (end < 0) refuse("safetensors must be read from a regular file");
  const auto file_bytes = static_cast<uint64_t>(end);
  if (file_bytes < kLengthBytes) refuse("not a safetensors file: it has only {} bytes", file_bytes);
  uint64_t header_bytes = 0;
  read_at(file, 0, &header_bytes, kLengthBytes);
  if (header_bytes > file_bytes - kLengthBytes)
    refuse("not a safetensors file, or one cut short: its header would end past the end of the file");
  if (header_bytes > kMaxHeaderBytes) refuse("the header is past the limit of {} MiB", kMaxHeaderBytes >> 20);

  std::string text(header_bytes, '\0');
  read_at(file, kLengthBytes, text.data(), header_bytes);
  if (std::ranges::count_if(text, [](char c) { return c == '[' || c == '{'; }) > kMaxHeaderBrackets) {
    refuse("the header is past the limit of {} lists and objects", kMaxHeaderBrackets);
  }
  const json header = json::parse(text, nullptr, false);
  if (!header.is_object()) refuse("not a safetensors file: its header is not a JSON object");

  HostTensors tensors;
  for (const std::string& name : names) {
    if (const auto entry = header.find(name); entry != header.end()) {
      tensors.emplace(name, read_tensor(file, *entry, name, kLengthBytes + header_bytes, file_bytes));
    }
  }
  return tensors;
}

std::vector<std::string_view> safetensors_parts(const HostTensors& tensors, std::string& header) {
  // With the widest elements first, every tensor is aligned for readers that map the file.
  std::vector<const HostTensors::value_type*> ordered;
  for (const auto& entry : tensors) ordered.push_back(&entry);
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto* entry) { return size_of(entry->second.dtype); });

  std::vector<std::string_view> parts(1);
  json entries = json::object();
  size_t offset = 0;
  for (const auto* entry : ordered) {
    const auto& [name, tensor] = *entry;
    if (name == "__metadata__") refuse("safetensors reserves the name __metadata__");
    if (!is_utf8(name)) refuse("safetensors needs names in UTF-8, and output '{}' has other bytes", name);
    entries[name] = {{"dtype", std::ranges::find(kStoredTypes, tensor.dtype, &StoredType::dtype)->name},
                     {"shape", tensor.shape},
                     {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
    parts.emplace_back(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
  }
  std::string text = entries.dump();
  text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  header = std::string(length.begin(), length.end()) + text;
  parts.front() = header;
  return parts;
}

}  // namespace meshfuse::command
