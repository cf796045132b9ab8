#include <cstring>

#include "compile/memory_view.h"
#include "meshfuse/piece.h"
#include "runtime/device_memory.h"
#include "support/check.h"
#include "support/integers.h"

// Copies between dense host tensors and strided device tensors.
namespace meshfuse {
namespace {

/// Calls `visit(view's byte offset, dense byte offset, bytes)` for each run that is dense on both sides.
template <typename Visit>
void for_each_dense_run(const compile::MemoryView& view, const Visit& visit) {
  size_t outer_dims = view.extents.size();
  int64_t run = 1;
  for (; outer_dims > 0 && (view.strides[outer_dims - 1] == run || view.extents[outer_dims - 1] == 1);
       --outer_dims) {
    run *= view.extents[outer_dims - 1];
  }
  const int64_t bytes = run * view.element_bytes;
  int64_t dense = 0;
  const auto walk = [&](const auto& self, size_t dim, int64_t offset) -> void {
    if (dim == outer_dims) {
      visit(offset * view.element_bytes, dense, bytes);
      dense += bytes;
      return;
    }
    for (int64_t i = 0; i < view.extents[dim]; ++i) self(self, dim + 1, offset + i * view.strides[dim]);
  };
  walk(walk, 0, 0);
}

/// One copy of the whole span beats a copy for each run, unless there is one run or the span is mostly gaps.
bool is_worth_staging(const compile::MemoryView& view) {
  constexpr int64_t kGapBytesWorthACopy = 4096;
  const std::vector<int64_t> dense = compile::dense_strides(view.extents);
  return !std::equal(dense.begin(), dense.end(), view.strides.begin()) &&
         view.span().size() / kGapBytesWorthACopy <= view.element_count();
}

std::vector<int64_t> strides_or_dense(std::span<const int64_t> shape, std::vector<int64_t> strides) {
  if (strides.empty()) return compile::dense_strides(shape);
  if (strides.size() != shape.size())
    fail("a tensor of {} dims has {} strides", shape.size(), strides.size());
  return strides;
}

}  // namespace

DeviceTensor upload(const Device& device, const HostTensor& tensor, std::vector<int64_t> strides,
                    int64_t offset) {
  DeviceTensor result{nullptr, tensor.dtype, tensor.shape, strides_or_dense(tensor.shape, std::move(strides)),
                      to_dlpack(device)};
  const compile::MemoryView view{result.shape, result.strides, size_of(tensor.dtype)};
  const compile::ByteRange span = view.span();
  if (std::ssize(tensor.bytes) != view.element_count() * view.element_bytes) {
    fail("a host tensor of {} elements has {} bytes", view.element_count(), tensor.bytes.size());
  }
  // Only the offset's effect on alignment can matter, so it costs less than one aligned block.
  constexpr int64_t kBlock = 256;
  const int64_t lead =
      rounded_up(-span.begin, kBlock) + (offset & (kBlock - 1)) * view.element_bytes % kBlock;
  result.owner = share_device_memory(device, nullptr, lead + span.end, nullptr);
  std::byte* first = static_cast<std::byte*>(result.owner.get()) + lead;
  result.data = first;
  if (span.size() == 0) return result;

  // Gaps read as NaN, or as a wild integer.
  std::vector<std::byte> staged(is_worth_staging(view) ? span.size() : 0, std::byte{0xff});
  for_each_dense_run(view, [&](int64_t at, int64_t dense, int64_t bytes) {
    if (staged.empty()) return device.copy_from_host(first + at, &tensor.bytes[dense], bytes);
    std::memcpy(&staged[at - span.begin], &tensor.bytes[dense], bytes);
  });
  if (!staged.empty()) device.copy_from_host(first + span.begin, staged.data(), staged.size());
  return result;
}

HostTensor download(const Device& device, const DeviceTensor& tensor, Stream stream) {
  HostTensor result = HostTensor::zeros(tensor.dtype, tensor.shape);
  if (result.bytes.empty()) return result;
  const std::vector<int64_t> strides = strides_or_dense(tensor.shape, tensor.strides);
  const compile::MemoryView view{tensor.shape, strides, size_of(tensor.dtype)};
  const compile::ByteRange span = view.span();
  const auto* first = static_cast<const std::byte*>(tensor.data);

  std::vector<std::byte> staged(is_worth_staging(view) ? span.size() : 0);
  if (!staged.empty()) device.copy_to_host(staged.data(), first + span.begin, staged.size(), stream);
  for_each_dense_run(view, [&](int64_t at, int64_t dense, int64_t bytes) {
    if (staged.empty()) return device.copy_to_host(&result.bytes[dense], first + at, bytes, stream);
    std::memcpy(&result.bytes[dense], &staged[at - span.begin], bytes);
  });
  return result;
}

}  // namespace meshfuse
