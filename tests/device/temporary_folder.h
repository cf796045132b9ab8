#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "device/files.h"

namespace meshfuse::testing {

/// A private folder, removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder() { EXPECT_NE(mkdtemp(folder_.data()), nullptr); }
  ~TemporaryFolder() { std::filesystem::remove_all(folder_); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  std::string path(std::string_view name) const { return folder_ + "/" + std::string(name); }
  /// Returns the new file's path.
  std::string write(std::string_view name, std::string_view bytes) const {
    EXPECT_TRUE(write_file(path(name), bytes));
    return path(name);
  }

 private:
  std::string folder_ = ::testing::TempDir() + "meshfuse-XXXXXX";
};

}  // namespace meshfuse::testing
