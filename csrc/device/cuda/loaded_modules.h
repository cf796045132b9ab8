#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "device/cuda/driver.h"
#include "device/once_cache.h"
#include "support/target.h"

namespace meshfuse::cuda {

/// A GPU's compiled kernels, by their text.
///
/// A module is *idle* once no kernel holds it, it is not among the MESHFUSE_LOADED_KERNELS that were asked
/// for last, and no CUDA graph has captured it. Its last owner may let go at any moment, even in a capture or
/// while it runs, so it is only listed then, and `unload_idle` does the rest.
class LoadedModules {
 public:
  struct Module {
    CUmodule handle = nullptr;
    std::atomic<bool> is_in_a_graph = false;  ///< for good, since a graph may be replayed at any time
  };

  LoadedModules(const Context& context, const Target& target);

  std::shared_ptr<Module> get(const std::string& text);
  /// When enough are idle to be worth it, waits for the whole GPU and unloads them. That ends any capture
  /// on the GPU with an error, and the driver has no way to ask whether there is one.
  void unload_idle();

 private:
  std::shared_ptr<Module> load(const std::string& text);

  const Context& context_;
  const Target& target_;
  std::size_t most_recent_;
  std::mutex mutex_;
  std::vector<CUmodule> idle_;
  std::vector<CUmodule> left_to_graphs_;  ///< never unloaded
  OnceCache<std::shared_ptr<Module>> recent_{most_recent_};
};

}  // namespace meshfuse::cuda
