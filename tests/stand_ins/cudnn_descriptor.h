#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#pragma GCC visibility push(default)
#include <cudnn_graph.h>
#pragma GCC visibility pop

namespace stand_in {

/// Any descriptor of cuDNN's backend. It keeps copies of the descriptors that it is given.
struct CudnnDescriptor {
  cudnnBackendDescriptorType_t type{};
  bool is_final = false;
  std::map<cudnnBackendAttributeName_t, std::vector<std::byte>> values;
  std::map<cudnnBackendAttributeName_t, std::vector<CudnnDescriptor>> parts;
  std::shared_ptr<void> kernels;  ///< of a finalized execution plan, which go when it does

  const CudnnDescriptor& operator[](cudnnBackendAttributeName_t name) const { return parts.at(name).at(0); }

  /// Empty if the attribute is not set.
  template <typename T>
  std::vector<T> all(cudnnBackendAttributeName_t name) const {
    const auto found = values.find(name);
    if (found == values.end()) return {};
    std::vector<T> list(found->second.size() / sizeof(T));
    std::memcpy(static_cast<void*>(list.data()), found->second.data(), found->second.size());
    return list;
  }
  template <typename T>
  T one(cudnnBackendAttributeName_t name) const {
    return all<T>(name).at(0);
  }
  bool is_true(cudnnBackendAttributeName_t name) const {
    return values.contains(name) && one<char>(name) != 0;
  }
};

/// Reads the tensors that are passed by value now, and gives the work that runs the graph's ops. `addresses`
/// is by unique id. Either throws where the graph breaks a rule.
std::function<void()> work_of_graph(const CudnnDescriptor& graph, std::map<std::int64_t, void*> addresses);

}  // namespace stand_in
