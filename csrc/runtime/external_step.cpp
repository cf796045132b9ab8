#include "runtime/external_step.h"

#include <algorithm>

#include "device/emulator/stream_queues.h"
#include "ir/external_function.h"
#include "ops/run_external.h"
#include "support/check.h"

namespace meshfuse {
namespace {

ExternalTensor lend_piece(const StridedTensor& piece, const DeviceImpl& device, bool is_row_major) {
  const DLDevice place{device.kind() == DeviceKind::Cuda ? kDLCUDA : kDLCPU, device.ordinal()};
  ExternalTensor lent{
      {piece.data, piece.dtype, piece.extents, piece.strides, place}, piece.whole_extents, piece.starts};
  // A plan leaves any stride to a dim that has no second element, but other libraries check those too.
  std::int64_t dense = 1;
  for (size_t d = lent.shape.size(); d-- > 0;) {
    if (is_row_major || lent.shape[d] <= 1 || piece.element_count() == 0) lent.strides[d] = dense;
    dense = lent.strides[d] * std::max<std::int64_t>(lent.shape[d], 1);
  }
  return lent;
}

/// It has an element.
emulator::ByteSet bytes_of_view(const DeviceTensor& view) {
  std::vector<emulator::ByteSet::Axis> axes;
  for (size_t d = 0; d < view.shape.size(); ++d) axes.push_back({view.shape[d], view.strides[d]});
  return emulator::ByteSet::of_strided(view.data, size_of(view.dtype), axes, 1);
}

void add_views(std::span<const ExternalTensor> views, std::vector<emulator::ByteSet>& touched) {
  for (const ExternalTensor& view : views) {
    if (!view.number && std::ranges::count(view.shape, 0) == 0) touched.push_back(bytes_of_view(view));
  }
}

void add_pieces(const ExternalCall& lent, Footprint& footprint) {
  add_views(lent.operands, footprint.reads);
  add_views(lent.results, footprint.writes);
}

}  // namespace

void require_external_function(const ir::Tensor& op) {
  const ir::ExternalFunction& function = *op.as<ir::External>()->function;
  if (function.definition->run) return;
  fail("{}",
       ir::located(
           op.origin,
           fmt::format("the external op {} has no function here, so the program can be planned and not run",
                       function.name)));
}

bool has_no_work(const FunctionCall& call) {
  const ir::FactoredCall& factors = call.op.as<ir::External>()->function->factors;
  for (size_t position = 0; position < call.operands.size(); ++position) {
    const std::vector<int>& of_dims = factors.operands[position].factors;
    for (size_t d = 0; d < of_dims.size(); ++d) {
      if (of_dims[d] != ir::FactoredCall::kWhole && call.operands[position].extents[d] == 0) return true;
    }
  }
  return false;
}

ExternalCall lend_pieces(const FunctionCall& call, const DeviceImpl& device, Stream stream) {
  const bool is_row_major =
      call.op.as<ir::External>()->function->definition->strides == ExternalStrides::RowMajor;
  ExternalCall lent{.stream = stream};
  for (const StridedTensor& piece : call.operands) {
    lent.operands.push_back(lend_piece(piece, device, is_row_major));
    if (piece.extents.empty() && piece.data == nullptr) lent.operands.back().number = piece.number;
  }
  for (const StridedTensor& piece : call.results)
    lent.results.push_back(lend_piece(piece, device, is_row_major));
  return lent;
}

void run_external_step(const FunctionCall& call, DeviceImpl& device, Stream stream) {
  if (has_no_work(call)) {
    for (const StridedTensor& result : call.results)
      device.clear(result.data, result.element_count() * size_of(result.dtype), stream);
    return;
  }
  const std::shared_ptr<const ExternalOpDefinition>& op = call.op.as<ir::External>()->function->definition;
  ExternalCall lent = lend_pieces(call, device, stream);
  if (device.kind() != DeviceKind::Emulator)
    return device.with_context([&] { ops::run_external(op->name, op->run, lent); });
  emulator::run_on_stream(stream, [op, lent = std::move(lent)](Footprint* footprint) {
    ops::run_external(op->name, op->run, lent);
    if (footprint != nullptr) add_pieces(lent, *footprint);
  });
}

void run_delegated_step(const FunctionCall& call, DeviceImpl& device, Stream stream,
                        const std::function<void()>& work) {
  if (device.kind() != DeviceKind::Emulator) return device.with_context(work);
  emulator::run_on_stream(stream, [&](Footprint* footprint) {
    work();
    if (footprint != nullptr) add_pieces(lend_pieces(call, device, stream), *footprint);
  });
  if (emulator::StreamQueues* queues = emulator::StreamQueues::current()) queues->catch_up(stream);
}

}  // namespace meshfuse
