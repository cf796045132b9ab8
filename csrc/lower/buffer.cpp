#include "lower/buffer.h"

#include "support/check.h"

namespace meshfuse::lower {

AccessPointer::AccessPointer(const std::vector<Buffer>& buffers, BufferRef buffer, DType dtype,
                             std::vector<Expr> base, layout::Shape extent, AccessMask mask)
    : buffer_(buffer), dtype_(dtype), base_(std::move(base)), extent_(std::move(extent)), mask_(mask) {
  const Buffer& target = buffers.at(buffer);
  if (dtype != target.dtype)
    internal_error("an access of {} to {}, which holds {}", name_of(dtype), target.name,
                   name_of(target.dtype));
  MESHFUSE_ASSERT(base_.size() == target.shape.size() && extent_.size() <= base_.size());
  extent_.insert(extent_.begin(), base_.size() - extent_.size(), 1);
}

LinearRange AccessPointer::range(const std::vector<Buffer>& buffers) const {
  const Buffer& buffer = buffers[buffer_];
  Expr first = 0;
  Expr reach = 0;
  for (size_t d = 0; d < base_.size(); ++d) {
    first = first * buffer.shape[d] + base_[d];
    reach = reach * buffer.shape[d] + extent_[d] - 1;
  }
  return {.start = buffer.element_offset + first, .count = product(extent_), .span = reach + 1};
}

}  // namespace meshfuse::lower
