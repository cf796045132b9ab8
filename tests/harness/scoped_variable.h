#pragma once

#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

namespace meshfuse {

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, (std::string_view(name) == "MESHFUSE_DISABLE" ? also_disabling(value) : value).c_str(), 1);
  }
  ~ScopedVariable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  /// What was off when the process started stays off, so that tools/gpu_check can take a feature out of any
  /// test.
  std::string also_disabling(const std::string& names) const {
    static const std::string from_the_start = old_.value_or("");
    return from_the_start.empty() ? names : from_the_start + "," + names;
  }

  const char* name_;
  std::optional<std::string> old_;
};

}  // namespace meshfuse
