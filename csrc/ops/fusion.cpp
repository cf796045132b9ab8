#include <algorithm>

#include "ops/call.h"
#include "ops/limits.h"
#include "ops/number_evaluation.h"

namespace meshfuse {

using namespace ops;

Fusion::Fusion() : builder_(std::make_shared<Builder>()) {}

Fusion::Fusion(const Fusion& other) : builder_(std::make_shared<Builder>(Access::builder(other))) {}

Fusion& Fusion::operator=(const Fusion& other) {
  if (this != &other) *this = Fusion(other);
  return *this;
}

Size Fusion::dim(std::string name, std::optional<int64_t> default_value) {
  Builder& b = Access::builder(*this);
  Call call("dim", {}, &b);
  b.check_name(name);
  if (b.graph.dims.size() == kMaxDims) b.refuse("the program is past the limit of {} dims", kMaxDims);
  if (!b.parameter_names.insert(name).second) b.refuse("there is a dim or scalar named {} already", name);
  if (default_value.value_or(0) < 0)
    b.refuse("{} is {}, and a size cannot be negative", name, default_value.value_or(0));
  call.record(Statement::Kind::Dim, static_cast<int>(b.graph.dims.size()));
  return Access::size(b, b.add_dim(std::move(name), default_value));
}

Tensor Fusion::scalar(std::string name, Number default_value) {
  Builder& b = Access::builder(*this);
  Call call("scalar", {}, &b);
  b.check_name(name);
  if (!b.parameter_names.insert(name).second) b.refuse("there is a dim or scalar named {} already", name);
  const int position = static_cast<int>(b.graph.scalars.size());
  const TensorId id = b.add_number(ir::ScalarParameter{position}, {}, dtype_of(default_value));
  b.graph[id].name = name;
  b.graph.scalars.push_back({std::move(name), default_value});
  call.record(Statement::Kind::Scalar, id);
  return Access::tensor(b, id);
}

void Fusion::set_origin(std::string origin) {
  // A line break would end the comments that cite it.
  std::ranges::replace_if(origin, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  Access::builder(*this).origin = std::move(origin);
}

int Fusion::world_size() const { return Access::builder(*this).graph.world_size(); }

std::vector<InputDescription> Fusion::inputs() const {
  Builder& b = Access::builder(*this);
  std::vector<InputDescription> result;
  for (const ir::InputDeclaration& input : b.graph.inputs) {
    const ir::Tensor& tensor = b[input.tensor];
    result.push_back({input.name, tensor.dtype, Access::sizes(b, tensor.shape), input.order,
                      Access::sizes(b, input.strides), Access::size(b, input.offset)});
  }
  return result;
}

std::vector<OutputDescription> Fusion::outputs() const {
  Builder& b = Access::builder(*this);
  std::vector<OutputDescription> result;
  for (const ir::OutputDeclaration& output : b.graph.outputs) {
    result.push_back({output.name, b[output.tensor].dtype, Access::sizes(b, b[output.tensor].shape)});
    if (output.into) result.back().into = b.graph.inputs[*output.into].name;
  }
  return result;
}

SizeValues Fusion::default_sizes() const {
  SizeValues sizes;
  for (const ir::DimDeclaration& dim : Access::builder(*this).graph.dims) {
    if (dim.default_value) sizes.emplace(dim.name, *dim.default_value);
  }
  return sizes;
}

ScalarValues Fusion::default_scalars() const {
  ScalarValues scalars;
  for (const ir::ScalarDeclaration& scalar : Access::builder(*this).graph.scalars) {
    scalars.emplace(scalar.name, scalar.default_value);
  }
  return scalars;
}

}  // namespace meshfuse
