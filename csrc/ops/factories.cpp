#include "ops/call.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace meshfuse {

using namespace ops;

Tensor Fusion::number(const Operand& value) {
  Call call("number", {value}, &Access::builder(*this));
  const TensorId id = call.operand(value);
  if (!call.builder()[id].is_number) call.builder().refuse("needs a number or a size, and got a tensor");
  return call.finish(id);
}

Tensor Fusion::full(DType dtype, const std::vector<Size>& shape, const Operand& value) {
  Call call("full", {dtype, shape, value}, &Access::builder(*this));
  return call.finish(filled(call.builder(), dtype, call.shape(shape), call.operand(value)));
}

Tensor Fusion::arange(DType dtype, const Size& count) {
  Call call("arange", {dtype, count}, &Access::builder(*this));
  Builder& b = call.builder();
  return call.finish(convert(b, b.add(ir::Iota{}, {}, DType::I64, {call.size(count)}), dtype));
}

Tensor Fusion::rand(const std::vector<Size>& shape, const Operand& seed, const Operand& stream) {
  Call call("rand", {shape, seed, stream}, &Access::builder(*this));
  Builder& b = call.builder();
  const auto key = [&](std::string_view what, const Operand& value) {
    const TensorId id = call.operand(value);
    if (!is_integer(b[id].dtype) || b[id].rank() > 0) {
      b.refuse("needs one integer as its {}, and got {} {}", what, name_of(b[id].dtype),
               b.describe(b[id].shape));
    }
    return convert(b, id, DType::I64);
  };
  return call.finish(
      b.add(ir::Random{}, {key("seed", seed), key("stream", stream)}, DType::F32, call.shape(shape)));
}

}  // namespace meshfuse
