#include "harness/addends.h"

#include <algorithm>
#include <cmath>

namespace meshfuse::harness {
namespace {

struct Addend {
  std::int64_t position = 0, count = 1;
};

Addend addend_of(const Placement& placement, int rank) {
  std::int64_t place = std::ranges::find(placement.devices, rank) - placement.devices.begin();
  Addend addend;
  for (int axis = static_cast<int>(placement.axes.size()); axis-- > 0;) {
    const std::int64_t size = placement.axes[axis].second;
    if (std::ranges::count(placement.partial, axis) > 0)
      addend = {(addend.position * size) + (place % size), addend.count * size};
    place /= size;
  }
  return addend;
}

/// Deals out up to four units, one at a time, and gives any rest to the addend that is next. A small value
/// also gets a 1 and a -1. Among four addends, 3 is 1 + 0 + 1 + 1 and -1 is 1 + -1 + -1 + 0.
///
/// It depends on the value alone, so replicas agree, and so do elements that share an address.
std::int64_t share_of(std::int64_t value, Addend addend) {
  const std::int64_t sign = value < 0 ? -1 : 1, units = std::abs(std::clamp<std::int64_t>(value, -4, 4));
  std::int64_t turn = 2 * (4 + (sign * units)), share = 0;
  const auto deal = [&](std::int64_t amount) {
    share += turn++ % addend.count == addend.position ? amount : 0;
  };
  for (std::int64_t unit = 0; unit < units; ++unit) deal(sign);
  deal(value - (sign * units));
  if (units <= 2) {
    deal(1);
    deal(-1);
  }
  return share;
}

Number share_of(const Number& value, Addend addend) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return share_of(*integer, addend);
  const double real = std::get<double>(value);
  if (std::fabs(real) <= 4 && real == std::trunc(real))
    return static_cast<double>(share_of(static_cast<std::int64_t>(real), addend));
  return addend.position == (real < 0 ? addend.count - 1 : addend.count / 2) ? real : 0.0;
}

}  // namespace

DeviceTensors scatter_with_addends(const Executor& executor, const HostTensors& inputs,
                                   const SizeValues& sizes) {
  DeviceTensors pieces = executor.scatter(inputs, sizes);
  for (const InputDescription& input : executor.planner().fusion().inputs()) {
    Piece piece = executor.planner().input_piece(input.name, executor.rank(), sizes);
    if (!piece.held || piece.placement.partial.empty()) continue;
    piece.first_addend = true;
    HostTensor values = cut_piece(inputs.at(input.name), piece);
    const Addend addend = addend_of(piece.placement, executor.rank());
    for (std::int64_t i = 0, count = values.element_count(); i < count; ++i)
      values.set(i, share_of(values.get(i), addend));
    DeviceTensor& scattered = pieces.at(input.name);
    scattered = upload(executor.device(), to_allocation(std::move(values), piece), scattered.strides,
                       input.offset.evaluate(sizes));
  }
  return pieces;
}

}  // namespace meshfuse::harness
