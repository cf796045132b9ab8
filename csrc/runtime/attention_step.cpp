#include "runtime/attention_step.h"

#include <algorithm>

#include "ir/attention.h"

namespace meshfuse {
namespace {

/// Of batches, and of heads, in one call: the kernels lay each along a grid's y or z.
constexpr std::int64_t kMostBatchesOrHeads = 65535;

/// Some of a device's batches and heads, as one call of the kernels takes them.
struct HeadRange {
  std::int64_t first_batch, batches, first_head, heads, first_key_head, key_heads;
};

/// A dim of one element gets the stride that it would have in a row-major tensor, since the kernels check
/// every stride.
HeadsView view_from(const StridedTensor& tensor, std::int64_t batch, std::int64_t head) {
  const auto stride = [&](size_t d) {
    std::int64_t inside = 1;
    for (size_t inner = d + 1; inner < tensor.extents.size(); ++inner) inside *= tensor.extents[inner];
    return tensor.extents[d] > 1 ? tensor.strides[d] : inside;
  };
  auto* data = static_cast<std::byte*>(tensor.data);
  if (data != nullptr) data += (batch * stride(0) + head * stride(1)) * size_of(tensor.dtype);
  return {data, stride(0), stride(1), stride(2)};
}

/// Under a causal mask, none after the device's last query, unless that would leave fewer than the kernels
/// take.
std::int64_t keys_in_use(const FunctionCall& call) {
  const StridedTensor& q = call.operands[ir::attention_operand::kQueries];
  const std::int64_t keys = call.operands[ir::attention_operand::kKeys].extents[2];
  return ir::is_causal(call.op) ? std::min(keys, std::max<std::int64_t>(q.starts[2] + q.extents[2], 2))
                                : keys;
}

FusedAttention attention_of(const FunctionCall& call, const HeadRange& range) {
  using namespace ir::attention_operand;
  const auto by_query = [&](const StridedTensor& x) {
    return view_from(x, range.first_batch, range.first_head);
  };
  const auto by_key = [&](const StridedTensor& x) {
    return view_from(x, range.first_batch, range.first_key_head);
  };
  const StridedTensor &q = call.operands[kQueries], &v = call.operands[kValues];
  const bool is_backward = call.op.as<ir::AttentionGradients>() != nullptr;
  const auto* scale = std::get_if<double>(&call.operands[kScale].number);
  const std::int64_t earlier_queries = (range.first_batch * q.extents[1] + range.first_head) * q.extents[2];
  FusedAttention attention{.is_backward = is_backward,
                           .dtype = q.dtype,
                           .batches = range.batches,
                           .heads = range.heads,
                           .key_heads = range.key_heads,
                           .queries = q.extents[2],
                           .keys = keys_in_use(call),
                           .width = q.extents[3],
                           .value_width = v.extents[3],
                           .scale = scale != nullptr ? *scale : 1,
                           .q = by_query(q),
                           .k = by_key(call.operands[kKeys]),
                           .v = by_key(v),
                           .output = by_query(is_backward ? call.operands[kOutput] : call.results[0]),
                           .statistics = static_cast<float*>(
                               by_query(is_backward ? call.operands[kStatistics] : call.results[1]).data),
                           .statistics_alignment = earlier_queries % 4 == 0 ? 16 : 4,
                           .workspace = call.scratch};
  if (ir::is_causal(call.op) && q.starts[2] < attention.keys - 1) attention.causal_offset = q.starts[2];
  if (is_backward) {
    attention.output_gradient = by_query(call.operands[kOutputGradient]);
    attention.q_gradient = by_query(call.results[0]);
    attention.k_gradient = by_key(call.results[1]);
    attention.v_gradient = by_key(call.results[2]);
  }
  return attention;
}

/// The kernels want equally many heads for each key head, and a shard may start or end inside a group. With
/// groups of 4, heads 3 to 13 are three ranges: head 3, heads 4 to 11, and heads 12 and 13. The statistics of
/// such a range are dense only within a batch, so it takes a call for each.
template <typename Visit>
void for_each_head_range(const FunctionCall& call, const Visit& visit) {
  const StridedTensor &q = call.operands[ir::attention_operand::kQueries],
                      &k = call.operands[ir::attention_operand::kKeys];
  if (q.element_count() == 0) return;
  const std::int64_t group = q.whole_extents[1] / k.whole_extents[1];
  for (std::int64_t done = 0, heads = 0; done < q.extents[1]; done += heads) {
    const std::int64_t head = q.starts[1] + done, left = q.extents[1] - done;
    const bool in_whole_groups = head % group == 0 && left >= group;
    const std::int64_t most = std::min(left, std::max(kMostBatchesOrHeads, group));
    heads = in_whole_groups ? most - most % group : std::min(left, group - head % group);
    const std::int64_t batches = heads == q.extents[1] ? kMostBatchesOrHeads : 1;
    for (std::int64_t batch = 0; batch < q.extents[0]; batch += batches)
      visit(HeadRange{batch, std::min(batches, q.extents[0] - batch), done, heads, head / group - k.starts[1],
                      in_whole_groups ? heads / group : 1});
  }
}

/// Keys that none of the device's queries sees have gradients of 0, which the kernels do not write.
void clear_gradients_of_unseen_keys(const FunctionCall& call, DeviceImpl& device, Stream stream) {
  std::int64_t seen = 0;
  for_each_head_range(
      call, [&](const HeadRange& range) { seen += range.batches * range.key_heads * keys_in_use(call); });
  for (const StridedTensor& gradient : call.results.subspan(1)) {
    if (seen * gradient.extents[3] < gradient.element_count())
      device.clear(gradient.data, gradient.element_count() * size_of(gradient.dtype), stream);
  }
}

}  // namespace

std::size_t attention_scratch_bytes(const FunctionCall& call, DeviceImpl& device) {
  std::size_t bytes = 0;
  for_each_head_range(call, [&](const HeadRange& range) {
    bytes = std::max(bytes, device.attention_workspace_bytes(attention_of(call, range)));
  });
  return bytes;
}

void run_attention(const FunctionCall& call, DeviceImpl& device, Stream stream) {
  if (call.op.as<ir::AttentionGradients>() != nullptr) clear_gradients_of_unseen_keys(call, device, stream);
  for_each_head_range(call,
                      [&](const HeadRange& range) { device.attention(attention_of(call, range), stream); });
}

}  // namespace meshfuse
