#include <gmock/gmock.h>

#include <fstream>
#include <sstream>

#include "harness/run_program.h"

namespace meshfuse::harness {
namespace {

std::vector<std::string> programs_in(const std::string& page) {
  std::ostringstream file;
  file << std::ifstream(MESHFUSE_SOURCE "/" + page).rdbuf();
  const std::string text = file.str();
  const std::string opening = "```python\n";
  std::vector<std::string> programs;
  for (size_t at = text.find(opening); at != std::string::npos; at = text.find(opening, at)) {
    at += opening.size();
    programs.push_back(text.substr(at, text.find("```", at) - at));
  }
  return programs;
}

TEST(Manual, EveryProgramRunsAndMatchesTheReference) {
  for (const char* page : {"docs/programs.md", "docs/vectorization.md", "docs/fusion.md",
                           "docs/scheduling.md", "docs/sharding.md"}) {
    const std::vector<std::string> programs = programs_in(page);
    EXPECT_THAT(programs, testing::Not(testing::IsEmpty())) << page;
    for (const std::string& program : programs)
      EXPECT_THAT(run_and_check(program).mismatches, testing::IsEmpty()) << page;
  }
}

}  // namespace
}  // namespace meshfuse::harness
