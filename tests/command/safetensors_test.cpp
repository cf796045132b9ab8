#include "safetensors.h"

#include <gmock/gmock.h>

#include <sstream>

namespace meshfuse::command {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

HostTensors read_bytes(const std::string& bytes, const std::vector<std::string>& names = {"x"}) {
  std::istringstream file(bytes);
  return read_safetensors(file, names);
}

std::string file_with(const std::string& header, const std::string& data = "12345678") {
  std::string length(8, '\0');
  for (size_t i = 0; i < 4; ++i) length[i] = static_cast<char>(header.size() >> (8 * i));
  return length + header + data;
}

TEST(Safetensors, ReadsOnlyTheTensorsAskedFor) {
  const HostTensors tensors = read_bytes(file_with(R"({"__metadata__": {"a": "b"},
      "other": {"dtype": "U16", "shape": [2], "data_offsets": [0, 4]},
      "x": {"dtype": "I16", "shape": [1, 2], "data_offsets": [4, 8]}}  )"),
                                         {"x", "absent"});
  ASSERT_EQ(tensors.size(), 1);
  EXPECT_THAT(tensors.at("x").shape, testing::ElementsAre(1, 2));
  EXPECT_EQ(tensors.at("x").get(1), Number(int64_t{0x3837}));
}

TEST(Safetensors, RoundTripsEveryDtypeAndAnyName) {
  HostTensors tensors{{"empty \"\\\n", HostTensor::zeros(DType::F32, {3, 0})}};
  std::vector<std::string> names{tensors.begin()->first};
  for (int dtype = 0; dtype <= static_cast<int>(DType::Bool); ++dtype) {
    names.emplace_back(name_of(static_cast<DType>(dtype)));
    (tensors[names.back()] = HostTensor::zeros(static_cast<DType>(dtype), {3})).set(2, 5.0);
  }
  std::string header;
  std::string bytes;
  for (const std::string_view part : safetensors_parts(tensors, header)) bytes += part;
  EXPECT_EQ(header.size() % 8, 0);
  const HostTensors again = read_bytes(bytes, names);
  for (const auto& [name, tensor] : tensors) {
    EXPECT_EQ(again.at(name).dtype, tensor.dtype);
    EXPECT_EQ(again.at(name).shape, tensor.shape);
    EXPECT_EQ(again.at(name).bytes, tensor.bytes);
  }
}

TEST(Safetensors, RefusesDamagedFiles) {
  const auto entry = [](const std::string& dtype, const std::string& shape, const std::string& offsets) {
    return file_with(R"({"x": {"dtype": )" + dtype + R"(, "shape": )" + shape + R"(, "data_offsets": )" +
                     offsets + "}}");
  };
  for (const auto& c : std::initializer_list<std::pair<std::string, const char*>>{
           {"", "only 0 bytes"},
           {"PK\3\4 a pickled checkpoint", "not a safetensors file"},
           {file_with("{\"x\": "), "not a JSON object"},
           {file_with(std::string(2'000'000, '[')), "limit"},
           {file_with("{\"x\": 3}"), "no dtype"},
           {entry("\"C64\"", "[1]", "[0, 8]"), "C64"},
           {entry("\"F32\"", "[-2]", "[0, 8]"), "shape"},
           {entry("\"F32\"", "[4294967296, 4294967296]", "[0, 0]"), "overflows the limit"},
           {entry("\"F32\"", "[3]", "[0, 8]"), "need 12"},
           {entry("\"F32\"", "[2]", "[8, 0]"), "data_offsets"},
           {entry("\"F32\"", "[4]", "[0, 16]"), "cut short"},
       }) {
    EXPECT_THAT([&] { read_bytes(c.first); }, ThrowsMessage<Error>(HasSubstr(c.second)));
  }
}

}  // namespace
}  // namespace meshfuse::command
