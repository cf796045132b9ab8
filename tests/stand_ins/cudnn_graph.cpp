// Runs a graph of cuDNN's primitive ops one by one, as the backend's manual defines them. It knows nothing of
// attention's patterns, so what comes out is what the graph says.
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numeric>
#include <stdexcept>

#include "device/half.h"
#include "stand_ins/cudnn_descriptor.h"
#include "stand_ins/gpu.h"

namespace stand_in {
namespace {

using Index = std::array<std::int64_t, 4>;

Index index_of(const CudnnDescriptor& tensor, cudnnBackendAttributeName_t name) {
  std::vector<std::int64_t> list = tensor.all<std::int64_t>(name);
  if (list.size() == 1) list.resize(4, 1);
  if (list.size() != 4) throw std::runtime_error("a cuDNN tensor without four dims");
  return {list[0], list[1], list[2], list[3]};
}
Index extents_of(const CudnnDescriptor& tensor) { return index_of(tensor, CUDNN_ATTR_TENSOR_DIMENSIONS); }
std::int64_t uid_of(const CudnnDescriptor& tensor) {
  return tensor.one<std::int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
}

/// As with real engines, a plan is made whatever the batches and heads, and it is the launch that fails.
void check_grid_of(const CudnnDescriptor& tensor) {
  const Index extents = extents_of(tensor);
  if (std::max(extents[0], extents[1]) > 65535)
    throw std::runtime_error("a cuDNN tensor with more batches or heads than a grid has blocks");
}

void for_each_index(const Index& extents, const std::function<void(const Index&)>& visit) {
  for (std::int64_t i = 0; i < extents[0] * extents[1] * extents[2] * extents[3]; ++i) {
    visit({i / (extents[1] * extents[2] * extents[3]), i / (extents[2] * extents[3]) % extents[1],
           i / extents[3] % extents[2], i % extents[3]});
  }
}

/// Visits each element with its offset in memory.
void for_each_element(const CudnnDescriptor& tensor,
                      const std::function<void(const Index&, std::int64_t)>& visit) {
  const Index strides = index_of(tensor, CUDNN_ATTR_TENSOR_STRIDES);
  for_each_index(extents_of(tensor), [&](const Index& at) {
    visit(at, std::inner_product(at.begin(), at.end(), strides.begin(), std::int64_t{0}));
  });
}

struct Values {
  Index extents;
  std::vector<double> elements = std::vector<double>(extents[0] * extents[1] * extents[2] * extents[3]);

  /// For an index into `space`. A shorter dim has one element for each group, and so one of 1 is broadcast.
  double& at(const Index& index, const Index& space) {
    std::int64_t position = 0;
    for (size_t d = 0; d < index.size(); ++d) {
      if (space[d] % extents[d] != 0) throw std::runtime_error("cuDNN tensors whose dims do not fit");
      position = position * extents[d] + index[d] / (space[d] / extents[d]);
    }
    return elements[position];
  }
  double& operator[](const Index& index) { return at(index, extents); }
};

/// Calls `use` with a value of the tensor's element type.
template <typename Use>
void with_element_type(const CudnnDescriptor& tensor, const Use& use) {
  switch (tensor.one<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE)) {
    case CUDNN_DATA_FLOAT: return use(0.0F);
    case CUDNN_DATA_HALF: return use(meshfuse::Half(0));
    case CUDNN_DATA_BFLOAT16: return use(meshfuse::BFloat16(0));
    case CUDNN_DATA_INT32: return use(0);
    case CUDNN_DATA_BOOLEAN: return use(char{});
    default: throw std::runtime_error("a cuDNN tensor of a type that the stand-in lacks");
  }
}

Values product_of(Values& a, Values& b, const Index& extents) {
  if (a.extents[2] != extents[2] || a.extents[3] != b.extents[2] || b.extents[3] != extents[3])
    throw std::runtime_error("a cuDNN matmul whose shapes do not fit");
  Values c{extents};
  for_each_index(extents, [&](const Index& at) {
    for (std::int64_t k = 0; k < a.extents[3]; ++k) {
      c[at] += a.at({at[0], at[1], at[2], k}, {extents[0], extents[1], a.extents[2], a.extents[3]}) *
               b.at({at[0], at[1], k, at[3]}, {extents[0], extents[1], b.extents[2], b.extents[3]});
    }
  });
  return c;
}

double apply(cudnnPointwiseMode_t mode, double x, double b, double t) {
  switch (mode) {
    case CUDNN_POINTWISE_IDENTITY: return x;
    case CUDNN_POINTWISE_ADD: return x + b;
    case CUDNN_POINTWISE_SUB: return x - b;
    case CUDNN_POINTWISE_MUL: return x * b;
    case CUDNN_POINTWISE_DIV: return x / b;
    case CUDNN_POINTWISE_EXP: return std::exp(x);
    case CUDNN_POINTWISE_LOG: return std::log(x);
    case CUDNN_POINTWISE_CMP_GE: return x >= b ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT: return t != 0 ? x : b;
    default:
      throw std::runtime_error("a pointwise mode that the stand-in for cuDNN lacks: " + std::to_string(mode));
  }
}

class GraphRun {
 public:
  GraphRun(const CudnnDescriptor& graph, std::map<std::int64_t, void*> addresses)
      : ops_(graph.parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)), addresses_(std::move(addresses)) {
    for (const CudnnDescriptor& op : ops_) {
      for (const auto& [name, parts] : op.parts) {
        if (parts.at(0).type == CUDNN_BACKEND_TENSOR_DESCRIPTOR) check_grid_of(parts[0]);
        if (parts.at(0).is_true(CUDNN_ATTR_TENSOR_IS_BY_VALUE))
          by_value_.emplace(uid_of(parts[0]), load(parts[0]));
      }
    }
  }

  /// The frontend lists ops after those that they need.
  void run() {
    values_ = by_value_;
    for (const CudnnDescriptor& op : ops_) {
      switch (op.type) {
        case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: pointwise(op); break;
        case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: reduce(op); break;
        case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: reshape(op); break;
        case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: multiply(op); break;
#if CUDNN_VERSION >= 91301
        case CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR: attend(op); break;
#endif
        default: throw std::runtime_error("an op that the stand-in for cuDNN lacks");
      }
    }
  }

 private:
  std::byte* address_of(const CudnnDescriptor& tensor) const {
    const auto found = addresses_.find(uid_of(tensor));
    if (found == addresses_.end()) throw std::runtime_error("a cuDNN tensor without a value or an address");
    const auto alignment = tensor.one<std::int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT);
    if (!tensor.is_true(CUDNN_ATTR_TENSOR_IS_BY_VALUE) &&
        reinterpret_cast<std::intptr_t>(found->second) % alignment != 0)
      throw std::runtime_error("a cuDNN tensor that is less aligned than it says");
    return static_cast<std::byte*>(found->second);
  }

  Values load(const CudnnDescriptor& tensor) const {
    Values values{extents_of(tensor)};
    const std::byte* base = address_of(tensor);
    const bool is_on_host = tensor.is_true(CUDNN_ATTR_TENSOR_IS_BY_VALUE);
    with_element_type(tensor, [&](auto element) {
      for_each_element(tensor, [&](const Index& at, std::int64_t offset) {
        const std::byte* address = base + offset * sizeof element;
        std::memcpy(static_cast<void*>(&element),
                    is_on_host ? address : view_to_read(address, sizeof element), sizeof element);
        values[at] = static_cast<float>(element);
      });
    });
    return values;
  }

  Values& read(const CudnnDescriptor& tensor) {
    const auto known = values_.find(uid_of(tensor));
    return known != values_.end() ? known->second
                                  : values_.emplace(uid_of(tensor), load(tensor)).first->second;
  }

  /// Rounds to the tensor's type.
  void write(const CudnnDescriptor& tensor, Values values) {
    std::byte* base = tensor.is_true(CUDNN_ATTR_TENSOR_IS_VIRTUAL) ? nullptr : address_of(tensor);
    with_element_type(tensor, [&]<typename Element>(Element /*zero*/) {
      for_each_element(tensor, [&](const Index& at, std::int64_t offset) {
        const auto element = static_cast<Element>(static_cast<float>(values[at]));
        values[at] = static_cast<float>(element);
        if (base != nullptr)
          std::memcpy(view_to_write(base + offset * sizeof element, sizeof element), &element,
                      sizeof element);
      });
    });
    values_.insert_or_assign(uid_of(tensor), std::move(values));
  }

  void pointwise(const CudnnDescriptor& op) {
    const CudnnDescriptor& how = op[CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR];
    const auto mode = how.one<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
    const auto operand = [&](cudnnBackendAttributeName_t name) {
      return op.parts.contains(name) ? read(op[name]) : Values{{1, 1, 1, 1}};
    };
    Values x = operand(CUDNN_ATTR_OPERATION_POINTWISE_XDESC),
           b = operand(CUDNN_ATTR_OPERATION_POINTWISE_BDESC),
           t = operand(CUDNN_ATTR_OPERATION_POINTWISE_TDESC),
           y{extents_of(op[CUDNN_ATTR_OPERATION_POINTWISE_YDESC])};
    const bool counts = mode == CUDNN_POINTWISE_GEN_INDEX;
    const std::int64_t axis = counts ? how.one<std::int64_t>(CUDNN_ATTR_POINTWISE_AXIS) : 0;
    for_each_index(y.extents, [&](const Index& at) {
      y[at] = counts ? static_cast<double>(at.at(axis))
                     : apply(mode, x.at(at, y.extents), b.at(at, y.extents), t.at(at, y.extents));
    });
    write(op[CUDNN_ATTR_OPERATION_POINTWISE_YDESC], std::move(y));
  }

  void reduce(const CudnnDescriptor& op) {
    const bool adds = op[CUDNN_ATTR_OPERATION_REDUCTION_DESC].one<int>(CUDNN_ATTR_REDUCTION_OPERATOR) ==
                      CUDNN_REDUCE_TENSOR_ADD;
    Values& x = read(op[CUDNN_ATTR_OPERATION_REDUCTION_XDESC]);
    Values y{extents_of(op[CUDNN_ATTR_OPERATION_REDUCTION_YDESC])};
    std::ranges::fill(y.elements, adds ? 0 : -HUGE_VAL);
    for_each_index(x.extents, [&](const Index& at) {
      double& total = y.at(at, x.extents);
      total = adds ? total + x[at] : std::max(total, x[at]);
    });
    write(op[CUDNN_ATTR_OPERATION_REDUCTION_YDESC], std::move(y));
  }

  /// Other dims and strides over the same memory.
  void reshape(const CudnnDescriptor& op) {
    const CudnnDescriptor &from = op[CUDNN_ATTR_OPERATION_RESHAPE_XDESC],
                          &to = op[CUDNN_ATTR_OPERATION_RESHAPE_YDESC];
    std::map<std::int64_t, double> memory;
    Values &x = read(from), y{extents_of(to)};
    for_each_element(from, [&](const Index& at, std::int64_t offset) { memory[offset] = x[at]; });
    for_each_element(to, [&](const Index& at, std::int64_t offset) { y[at] = memory.at(offset); });
    write(to, std::move(y));
  }

  void multiply(const CudnnDescriptor& op) {
    const CudnnDescriptor& c = op[CUDNN_ATTR_OPERATION_MATMUL_CDESC];
    write(c, product_of(read(op[CUDNN_ATTR_OPERATION_MATMUL_ADESC]),
                        read(op[CUDNN_ATTR_OPERATION_MATMUL_BDESC]), extents_of(c)));
  }

#if CUDNN_VERSION >= 91301
  /// The one op for attention without a mask.
  void attend(const CudnnDescriptor& op) {
    Values &q = read(op[CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC]),
           &k = read(op[CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC]);
    const double scale = read(op[CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC]).elements.at(0);
    Values transposed{{k.extents[0], k.extents[1], k.extents[3], k.extents[2]}};
    for_each_index(k.extents, [&](const Index& at) { transposed[{at[0], at[1], at[3], at[2]}] = k[at]; });
    Values weights = product_of(q, transposed, {q.extents[0], q.extents[1], q.extents[2], k.extents[2]});
    const CudnnDescriptor &output = op[CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC],
                          &statistics = op[CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC];
    Values totals{extents_of(statistics)};
    for_each_index(weights.extents, [&](const Index& at) {
      totals.at(at, weights.extents) += weights[at] = std::exp(scale * weights[at]);
    });
    for_each_index(weights.extents, [&](const Index& at) { weights[at] /= totals.at(at, weights.extents); });
    for (double& total : totals.elements) total = std::log(total);
    write(output, product_of(weights, read(op[CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC]), extents_of(output)));
    write(statistics, std::move(totals));
  }
#endif

  std::vector<CudnnDescriptor> ops_;
  std::map<std::int64_t, void*> addresses_;
  std::map<std::int64_t, Values> by_value_, values_;
};

}  // namespace

std::function<void()> work_of_graph(const CudnnDescriptor& graph, std::map<std::int64_t, void*> addresses) {
  return [run = GraphRun(graph, std::move(addresses))] { GraphRun(run).run(); };
}

}  // namespace stand_in
