#pragma once

#include <set>

#include "fuse/segmentation.h"

namespace meshfuse::fuse {

/// The positions of the in-place outputs that some step writes while their old value is still to be read.
std::set<int> premature_overwrites(const Segmentation& segmentation);

}  // namespace meshfuse::fuse
