// The stand-in for libcuda: kernels, which run on the emulator, or with MESHFUSE_STAND_IN=noop not at all.
#include <array>
#include <cstring>
#include <mutex>
#include <sstream>

#include "device/emulator/emulator_device.h"
#include "stand_ins/cubin.h"
#include "stand_ins/driver_state.h"
#include "stand_ins/settings.h"

namespace meshfuse::embedded {
std::string_view cuda_intrinsics();
}

struct CUfunc_st {
  meshfuse::KernelSource source;
  struct Parameter {
    bool pointer;
    size_t bytes;
    bool is_peers = false;
  };
  std::vector<Parameter> parameters;
  std::array<unsigned, 3> cluster{1, 1, 1};
  std::atomic<unsigned> max_shared_bytes = 48 * 1024;
  std::shared_ptr<void> pending = std::make_shared<char>();  ///< each queued or captured launch has a copy
};

struct CUmod_st {
  std::string text;
  std::map<std::string, CUfunc_st> functions;
};

namespace stand_in {
namespace {

const bool skip_launches = is_set("noop");
std::mutex modules_mutex;

CUresult load_module(CUmodule* module, const void* image) {
  STAND_IN_TRY(obstacle());
  ++stand_in_counts.module_loads;
  std::string_view text = static_cast<const char*>(image) + cubin_bytes(image);
  const std::string heading = kSourceMark + std::string(meshfuse::embedded::cuda_intrinsics());
  if (!text.starts_with(heading))
    return broken("the cubin is not from the stand-in for NVRTC", CUDA_ERROR_INVALID_IMAGE);
  *module = new CUmod_st{std::string(text.substr(heading.size()))};
  return CUDA_SUCCESS;
}

CUresult unload_module(CUmodule module) {
  STAND_IN_TRY(obstacle());
  for (const auto& [name, function] : module->functions) {
    if (function.pending.use_count() > 1)
      return broken("a module is unloaded while a stream or a graph holds its kernel",
                    CUDA_ERROR_ILLEGAL_STATE);
  }
  ++stand_in_counts.module_unloads;
  delete module;
  return CUDA_SUCCESS;
}

size_t parameter_bytes(const std::string& type) {
  if (type == "bool" || type.ends_with("8")) return 1;
  return type.ends_with("16") ? 2 : type.ends_with("32") ? 4 : 8;
}

/// From the attributes of a kernel, which `text` ends with.
std::array<unsigned, 3> cluster_of(const std::string& text) {
  std::array<unsigned, 3> cluster{1, 1, 1};
  const size_t start = text.rfind("CLUSTER_KERNEL(");
  if (start == std::string::npos) return cluster;
  std::istringstream numbers(text.substr(text.find(',', start)));
  for (unsigned& blocks : cluster) numbers.ignore() >> blocks;
  return cluster;
}

CUresult get_function(CUfunction* function, CUmodule module, const char* name) {
  const std::string& text = module->text;
  const size_t declared = text.find(std::string(name) + "(", text.rfind("KERNEL("));
  if (declared == std::string::npos) return CUDA_ERROR_NOT_FOUND;
  const std::scoped_lock lock(modules_mutex);
  const auto [entry, added] = module->functions.try_emplace(name);
  CUfunc_st& kernel = *(*function = &entry->second);
  if (!added) return obstacle();
  kernel.source = {.name = name, .text = text, .synchronizes = true};
  kernel.cluster = cluster_of(text.substr(0, declared));
  const size_t start = declared + std::strlen(name) + 1;
  if (const std::string_view table = "TABLE("; text.compare(start, table.size(), table) == 0) {
    // Any word may be an address. The others are too small to lie in an allocation.
    const size_t words = std::stoul(text.substr(start + table.size(), 8));
    kernel.source.takes_table = true;
    kernel.parameters.assign(words, {true, sizeof(void*)});
    for (size_t i = 0; i < words; ++i)
      kernel.source.parameters.push_back({"word " + std::to_string(i), true});
    return obstacle();
  }
  std::istringstream list(text.substr(start, text.find(')', start) - start));
  for (std::string declaration; std::getline(list, declaration, ',');) {
    std::string type;
    std::istringstream(declaration) >> type;
    const bool pointer = type.starts_with("Global<");
    kernel.parameters.push_back({pointer, pointer ? sizeof(void*) : parameter_bytes(type), type == "Peers"});
    kernel.source.parameters.push_back(
        {declaration.substr(declaration.rfind(' ') + 1), type != "Global<const"});
  }
  return obstacle();
}

CUresult launch_kernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                       unsigned y, unsigned z, unsigned shared_bytes, CUstream stream, void** arguments,
                       void** /*extra*/) {
  STAND_IN_TRY(obstacle());
  if (grid_x == 0 || grid_y == 0 || grid_z == 0 || grid_x > 0x7fffffff || grid_y > 65535 || grid_z > 65535 ||
      x * y * z == 0 || x * y * z > 1024 || z > 64 || shared_bytes > function->max_shared_bytes) {
    return broken("a launch outside the limits", CUDA_ERROR_INVALID_VALUE);
  }
  if (const auto [along_x, along_y, along_z] = function->cluster;
      grid_x % along_x != 0 || grid_y % along_y != 0 || grid_z % along_z != 0 ||
      along_x * along_y * along_z > 8)
    return broken("a grid that is no whole number of clusters, or too large a cluster",
                  CUDA_ERROR_INVALID_CLUSTER_SIZE);
  stand_in_counts.launches.fetch_add(1, std::memory_order_relaxed);
  if (skip_launches) return CUDA_SUCCESS;

  meshfuse::KernelSource source = function->source;
  source.block = {static_cast<int>(x), static_cast<int>(y), static_cast<int>(z)};
  source.shared_bytes = static_cast<int>(shared_bytes);
  const meshfuse::Target target = meshfuse::Target::named(is_set("sm_100") ? "sm_100" : "sm_90");
  const auto kernel = meshfuse::open_emulator(target)->compile({&source, 1})[0];
  std::vector<void*> values(function->parameters.size());  // the caller's may be gone when it runs
  for (size_t i = 0; i < values.size(); ++i) {
    const void* value =
        source.takes_table ? static_cast<const std::uint64_t*>(arguments[0]) + i : arguments[i];
    std::memcpy(static_cast<void*>(&values[i]), value, function->parameters[i].bytes);
  }
  note_launch(values);
  return enqueue(current_gpu(), stream, [=, gpu = current_gpu(), pending = function->pending] {
    std::unique_ptr<meshfuse::emulator::PeerPort> port;
    std::vector<void*> translated = values, pointers;
    std::vector<meshfuse::ParameterBounds> bounds;
    for (size_t i = 0; i < values.size(); ++i) {
      bounds.push_back(function->parameters[i].pointer ? translate(translated[i])
                                                       : meshfuse::ParameterBounds{});
      if (function->parameters[i].is_peers) translated[i] = (port = open_port(gpu, values[i])).get();
      pointers.push_back(static_cast<void*>(&translated[i]));
    }
    kernel->launch({grid_x, grid_y, grid_z}, pointers.data(), nullptr,
                   {bounds, nullptr, &footprint_of_work()});
  });
}

}  // namespace

Exports module_exports() {
  return {
      STAND_IN_EXPORT(cuModuleLoadData, 2000, load_module),
      STAND_IN_EXPORT(cuModuleUnload, 2000, unload_module),
      STAND_IN_EXPORT(cuModuleGetFunction, 2000, get_function),
      STAND_IN_EXPORT(cuFuncSetAttribute, 9000,
                      [](CUfunction function, CUfunction_attribute attribute, int value) {
                        if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
                            value > 227 * 1024)
                          return CUDA_ERROR_INVALID_VALUE;
                        function->max_shared_bytes = value;
                        return obstacle();
                      }),
      STAND_IN_EXPORT(cuLaunchKernel, 4000, launch_kernel),
  };
}

}  // namespace stand_in
