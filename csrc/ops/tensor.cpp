#include "ops/call.h"
#include "ops/primitives.h"

namespace meshfuse {
namespace {

using namespace ops;

const ir::Tensor& node_of(const Tensor& x) { return Access::builder(x)[Access::id(x)]; }

}  // namespace

DType Tensor::dtype() const { return node_of(*this).dtype; }
std::vector<Size> Tensor::shape() const {
  return Access::sizes(Access::builder(*this), node_of(*this).shape);
}
int Tensor::rank() const { return node_of(*this).rank(); }
bool Tensor::is_number() const { return node_of(*this).is_number; }
std::optional<Number> Tensor::constant() const { return constant_of(Access::builder(*this), id_); }

const Tensor& Tensor::named(std::string name) const {
  Builder& b = Access::builder(*this);
  b.op_name = "named";
  b.check_name(name);
  if (b[id_].name.empty()) b.graph[id_].name = std::move(name);
  return *this;
}

}  // namespace meshfuse
