// Today's command on the release's program files, against what the release's own command wrote for them.

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "command.h"
#include "harness/scoped_variable.h"
#include "meshfuse/program_text.h"
#include "safetensors.h"

namespace meshfuse::command {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

const fs::path kRelease = MESHFUSE_RELEASE_FOLDER;

/// A line of runs.txt, such as `bias_gelu --set t=6`.
struct RecordedRun {
  std::string name;
  std::vector<std::string> flags;

  fs::path program() const { return kRelease / "programs" / (name + ".fusion"); }
  fs::path recorded(const char* extension) const { return kRelease / "recorded" / (name + extension); }

  ScalarValues settings() const {
    ScalarValues values;
    for (size_t i = 1; i < flags.size(); i += 2) {
      const size_t equals = flags[i].find('=');
      const std::string value = flags[i].substr(equals + 1);
      values[flags[i].substr(0, equals)] = value == "True" ? 1.0 : std::stod(value);
    }
    return values;
  }
};

void PrintTo(const RecordedRun& run, std::ostream* out) { *out << run.name; }

std::vector<RecordedRun> recorded_runs() {
  std::vector<RecordedRun> runs;
  std::ifstream file(kRelease / "runs.txt");
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    RecordedRun& run = runs.emplace_back();
    words >> run.name;
    run.flags.assign(std::istream_iterator<std::string>(words), {});
  }
  return runs;
}

Json read_json(const fs::path& path) { return Json::parse(std::ifstream(path)); }

/// The objects of a report by their place, such as "/ranks/*/steps/*/tensors/*".
using Places = std::map<std::string, std::vector<const Json*>>;

void collect(const Json& value, const std::string& place, Places& places) {
  const bool is_by_name = place.ends_with("/tensors") || place.ends_with("/sizes");
  if (value.is_array() || is_by_name) {
    for (const Json& item : value) collect(item, place + "/*", places);
  } else if (value.is_object()) {
    places[place].push_back(&value);
    for (const auto& [key, item] : value.items()) collect(item, place + "/" + key, places);
  }
}

std::string type_of(const Json& value) { return value.is_number_integer() ? "integer" : value.type_name(); }

/// Steps may come and go, so they are not paired. A key that all objects of a place had must still be in all,
/// and one that only some had, such as `grid`, in some.
void expect_keys_kept(const Json& then, const Json& now) {
  Places old_places, new_places;
  collect(then, "", old_places);
  collect(now, "", new_places);
  for (const auto& [place, old_objects] : old_places) {
    const std::vector<const Json*>& new_objects = new_places[place];
    std::map<std::string, std::vector<std::string>> types;  // by key, one for each object that had it
    for (const Json* object : old_objects) {
      for (const auto& [key, value] : object->items()) types[key].push_back(type_of(value));
    }
    for (const auto& [key, old_types] : types) {
      SCOPED_TRACE(place + "/" + key);
      std::vector<std::string> new_types;
      for (const Json* object : new_objects) {
        if (object->contains(key)) new_types.push_back(type_of(object->at(key)));
      }
      EXPECT_THAT(new_types, testing::AllOf(testing::Not(testing::IsEmpty()), testing::Each(old_types[0])));
      EXPECT_TRUE(old_types.size() < old_objects.size() || new_types.size() == new_objects.size());
    }
  }
}

/// What the program and the flags decide, and no choice of the compiler's does.
Json fixed_facts(const Json& report, const Fusion& fusion) {
  const std::vector<InputDescription> inputs = fusion.inputs();
  Json facts;
  for (const Json& rank : report.at("ranks")) {
    Json own{{"rank", rank.at("rank")}, {"arch", rank.at("arch")}, {"sizes", rank.at("sizes")}};
    for (const Json& tensor : rank.at("tensors")) {
      const std::string name = tensor.at("name");
      if (std::ranges::count(inputs, name, &InputDescription::name) == 0) continue;
      for (const char* key : {"dtype", "shape", "sharding", "local_shape"})
        own["inputs"][name][key] = tensor.value(key, Json());
    }
    facts.push_back(own);
  }
  return facts;
}

class Released : public testing::TestWithParam<RecordedRun> {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "meshfuse-released-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    scratch_ = name;
  }
  void TearDown() override { fs::remove_all(scratch_); }

  /// The report of a run whose outputs match the reference.
  Json checked_run(const RecordedRun& run) const {
    const fs::path program = run.program(), report = scratch_ / "report.json";
    std::vector<const char*> argv{"meshfuse", "run",     program.c_str(), "--device",
                                  "emulator", "--check", "--report",      report.c_str()};
    for (const std::string& flag : run.flags) argv.push_back(flag.c_str());
    testing::internal::CaptureStdout();
    const int status = run_command(static_cast<int>(argv.size()), argv.data());
    const std::string printed = testing::internal::GetCapturedStdout();
    EXPECT_EQ(status, 0) << printed;
    return read_json(report);
  }

  fs::path scratch_;
};

TEST_P(Released, ProgramRunsAndItsReportKeepsItsKeys) {
  const RecordedRun& run = GetParam();
  const Json then = read_json(run.recorded(".json")), now = checked_run(run);
  expect_keys_kept(then, now);
  const Fusion fusion = read_program_file(run.program(), run.settings());
  EXPECT_EQ(Json::diff(fixed_facts(then, fusion), fixed_facts(now, fusion)), Json::array());
}

// `--check` alone would pass if an op changed its meaning in the reference and the kernels alike.
TEST_P(Released, ProgramMeansWhatItDid) {
  const RecordedRun& run = GetParam();
  const Fusion fusion = read_program_file(run.program(), run.settings());
  std::vector<std::string> names;
  for (const OutputDescription& output : fusion.outputs()) names.push_back(output.name);
  std::ifstream file(run.recorded(".safetensors"), std::ios::binary);
  const HostTensors then = read_safetensors(file, names);
  for (const Comparison& output : compare_with_reference(fusion, random_inputs(fusion), then))
    EXPECT_EQ(output.mismatches, 0) << output.name << output.first_mismatch;
}

INSTANTIATE_TEST_SUITE_P(Each, Released, testing::ValuesIn(recorded_runs()),
                         testing::PrintToStringParamName());

using ReleasedCache = Released;

// The record chose another launch than the heuristics'. It was for the kernel text of its time.
TEST_F(ReleasedCache, TuningRecordLapsesWithItsKernel) {
  const auto launch = [&] {
    const Json step = checked_run({"tuned"}).at("ranks").at(0).at("steps").at(0);
    return Json{step.at("grid"), step.at("block")};
  };
  const ScopedVariable cache("MESHFUSE_CACHE_DIR", scratch_.c_str());
  const Json untuned = launch();
  fs::copy(kRelease / "recorded/tuning", scratch_);
  EXPECT_EQ(launch(), untuned);
}

}  // namespace
}  // namespace meshfuse::command
