#include "device/cuda/loaded_modules.h"

#include "device/cuda/nvrtc.h"
#include "support/check.h"
#include "support/environment.h"

namespace meshfuse::cuda {
namespace {

constexpr std::size_t kUsualLoadedKernels = 2048;
constexpr std::size_t kRecentModulesForEachIdle = 8;

std::size_t loaded_kernels_from_environment() {
  const std::string text = environment("MESHFUSE_LOADED_KERNELS");
  if (text.empty()) return kUsualLoadedKernels;
  const std::size_t count = parse_number<std::size_t>(text).value_or(0);
  if (count == 0) fail("MESHFUSE_LOADED_KERNELS must be a positive whole number; got '{}'", text);
  return count;
}

}  // namespace

LoadedModules::LoadedModules(const Context& context, const Target& target)
    : context_(context), target_(target), most_recent_(loaded_kernels_from_environment()) {}

std::shared_ptr<LoadedModules::Module> LoadedModules::get(const std::string& text) {
  return recent_.get(text, [&] { return load(text); });
}

std::shared_ptr<LoadedModules::Module> LoadedModules::load(const std::string& text) {
  const std::string cubin = compile_with_nvrtc(text, target_).cubin;
  const ContextScope scope(context_);
  const BesideCapture beside(context_.driver);
  CUmodule handle = nullptr;
  context_.driver.ModuleLoadData(&handle, cubin.data());
  return {new Module{handle}, [this](const Module* unowned) {
            const std::unique_ptr<const Module> module(unowned);
            const std::scoped_lock lock(mutex_);
            (module->is_in_a_graph ? left_to_graphs_ : idle_).push_back(module->handle);
          }};
}

void LoadedModules::unload_idle() {
  std::vector<CUmodule> idle;
  {
    const std::scoped_lock lock(mutex_);
    if (idle_.size() <= most_recent_ / kRecentModulesForEachIdle) return;
    idle.swap(idle_);
  }
  const ContextScope scope(context_);
  const BesideCapture beside(context_.driver);
  // Their last launches may be on any stream. If the wait fails, the fault belongs to another call.
  if (context_.driver.CtxSynchronize.unchecked() != CUDA_SUCCESS) {
    const std::scoped_lock lock(mutex_);
    idle_.insert(idle_.end(), idle.begin(), idle.end());
    return;
  }
  for (CUmodule module : idle) context_.driver.ModuleUnload(module);
}

}  // namespace meshfuse::cuda
