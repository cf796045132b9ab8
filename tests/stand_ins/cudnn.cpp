// The stand-in for cuDNN's backend, under the real frontend. Its one engine takes any graph, and needs
// workspace.
#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "stand_ins/cudnn_descriptor.h"
#include "stand_ins/gpu.h"
#include "stand_ins/settings.h"

/// How many execution plans exist.
extern "C" {
__attribute__((visibility("default"))) std::atomic<int> stand_in_cudnn_plans;
}

struct cudnnContext {
  int gpu = 0;
  cudaStream_t stream = nullptr;
};

namespace {

using stand_in::broken;
using stand_in::CudnnDescriptor;

constexpr std::int64_t kEngineWorkspaceBytes = 4096;
/// Later versions have ops for a softmax and for a mask, which the stand-in lacks.
constexpr size_t kNewestVersion = 91900;

CudnnDescriptor& backend(cudnnBackendDescriptor_t handle) { return *static_cast<CudnnDescriptor*>(handle); }

size_t bytes_of_one(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR: return 1;
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR: return 8;
    default: return 4;
  }
}

/// What the library fills in itself.
void complete(CudnnDescriptor& descriptor) {
  const auto set = [&](cudnnBackendAttributeName_t name, std::int64_t value) {
    descriptor.values[name].resize(sizeof value);
    std::memcpy(descriptor.values[name].data(), &value, sizeof value);
  };
  if (descriptor.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    set(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, kEngineWorkspaceBytes);
    descriptor.kernels = std::make_shared<char>();
    ++stand_in_cudnn_plans;
  }
  if (descriptor.type != CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) return;
  CudnnDescriptor engine{CUDNN_BACKEND_ENGINE_DESCRIPTOR, true},
      configuration{CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, true};
  configuration.values[CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED].resize(sizeof(std::int32_t));
  engine.parts[CUDNN_ATTR_ENGINE_OPERATION_GRAPH] =
      descriptor.parts.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
  configuration.parts[CUDNN_ATTR_ENGINECFG_ENGINE] = {engine};
  descriptor.parts[CUDNN_ATTR_ENGINEHEUR_RESULTS] = {configuration};
}

}  // namespace

size_t cudnnGetVersion() {
  return stand_in::is_set("old_cudnn") ? 90100 : std::min<size_t>(CUDNN_VERSION, kNewestVersion);
}

const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return "an error of the stand-in"; }

void cudnnGetLastErrorString(char* message, size_t max_size) {
  if (max_size > 0) *message = 0;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (stand_in::current_gpu() < 0)
    return broken("cudnnCreate without a context", CUDNN_STATUS_NOT_INITIALIZED);
  if (stand_in::forbid_during_capture("cudnnCreate") != CUDA_SUCCESS) return CUDNN_STATUS_INTERNAL_ERROR;
  *handle = new cudnnContext{stand_in::current_gpu()};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* streamId) {
  *streamId = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new CudnnDescriptor{descriptorType};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  if (backend(descriptor).kernels) --stand_in_cudnn_plans;
  delete &backend(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType, int64_t elementCount,
                                       const void* arrayOfElements) {
  CudnnDescriptor& own = backend(descriptor);
  if (own.is_final) return broken("a change to a finalized descriptor", CUDNN_STATUS_BAD_PARAM);
  if (attributeType != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    const auto* bytes = static_cast<const std::byte*>(arrayOfElements);
    own.values[attributeName].assign(bytes, bytes + elementCount * bytes_of_one(attributeType));
    return CUDNN_STATUS_SUCCESS;
  }
  own.parts[attributeName].clear();
  for (int64_t i = 0; i < elementCount; ++i)
    own.parts[attributeName].push_back(
        backend(static_cast<const cudnnBackendDescriptor_t*>(arrayOfElements)[i]));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  // A real plan compiles and loads its kernels here.
  if (backend(descriptor).type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR &&
      (stand_in::current_gpu() < 0 ||
       stand_in::forbid_during_capture("finalizing a cuDNN plan") != CUDA_SUCCESS))
    return broken("a cuDNN plan without a context, or in a capture", CUDNN_STATUS_INTERNAL_ERROR);
  complete(backend(descriptor));
  backend(descriptor).is_final = true;
  return CUDNN_STATUS_SUCCESS;
}

/// An attribute that was never set is an empty list.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t* elementCount,
                                       void* arrayOfElements) {
  CudnnDescriptor& own = backend(descriptor);
  const size_t size = bytes_of_one(attributeType);
  const bool wants_parts = attributeType == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  const std::vector<std::byte> bytes = own.all<std::byte>(attributeName);
  const size_t parts = own.parts.contains(attributeName) ? own.parts.at(attributeName).size() : 0;
  const auto count = static_cast<int64_t>(wants_parts ? parts : bytes.size() / size);
  if (elementCount != nullptr) *elementCount = count;
  for (int64_t i = 0; i < std::min(count, requestedElementCount); ++i) {
    if (wants_parts) {
      backend(static_cast<cudnnBackendDescriptor_t*>(arrayOfElements)[i]) = own.parts.at(attributeName)[i];
    } else {
      std::memcpy(static_cast<std::byte*>(arrayOfElements) + i * size, &bytes[i * size], size);
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
  if (stand_in::current_gpu() != handle->gpu)
    return broken("a cuDNN handle of another GPU", CUDNN_STATUS_BAD_PARAM);
  const CudnnDescriptor& pack = backend(variantPack);
  const auto ids = pack.all<std::int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto pointers = pack.all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  std::map<std::int64_t, void*> addresses;
  for (size_t i = 0; i < ids.size(); ++i) addresses[ids[i]] = pointers.at(i);
  const CudnnDescriptor& engine =
      backend(executionPlan)[CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG][CUDNN_ATTR_ENGINECFG_ENGINE];
  try {
    const CUresult queued = stand_in::enqueue(
        handle->gpu, handle->stream,
        [workspace = pack.one<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE),
         kernels = std::weak_ptr(backend(executionPlan).kernels),
         run = stand_in::work_of_graph(engine[CUDNN_ATTR_ENGINE_OPERATION_GRAPH], std::move(addresses))] {
          if (kernels.expired()) throw std::runtime_error("the kernels of a cuDNN plan that is destroyed");
          std::memset(stand_in::view_to_write(workspace, kEngineWorkspaceBytes), 0xff, kEngineWorkspaceBytes);
          run();
        });
    return queued == CUDA_SUCCESS ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
  } catch (const std::exception& error) {
    return broken(error.what(), CUDNN_STATUS_BAD_PARAM);
  }
}
