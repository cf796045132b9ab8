#include "support/environment.h"

#include <cstdlib>
#include <sstream>

namespace meshfuse {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::vector<std::string> search_path(const char* name) {
  std::vector<std::string> folders;
  std::istringstream list(environment(name));
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) folders.push_back(folder);
  }
  return folders;
}

}  // namespace meshfuse
