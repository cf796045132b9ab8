#pragma once

#include <string>
#include <vector>

#include "fuzz/draft.h"

// The random choices that must not change a result: where tensors lie, and which loops compute them.
namespace meshfuse::fuzz {

/// For each dim, what cuts it: mesh axes, or `cyclic` of them.
using Cuts = std::vector<std::vector<std::string>>;
/// As `shard=` takes them.
std::string cuts_text(const Cuts& cuts);

/// None, one or several, whose ranks may be permuted, shared or apart.
void add_meshes(Draft& draft);
/// One with axes of these sizes.
void add_mesh_of(Draft& draft, const std::vector<int>& sizes, bool displaced);

/// Such as ", shard=[a0, None], partial=[a1], mesh=m0", with `keyword` before the list; empty without
/// a mesh. Marks `x` as summed if it becomes partial.
std::string sharding_options(Draft& draft, Value& x, const std::string& keyword);

/// An input's order or strides, and its offset. Marks `x` as overwritable unless elements overlap.
std::string layout_options(Draft& draft, Value& x);

/// Device axes if `may_shard`, an allocation of split, merged and reordered axes, or both.
void add_domain_steps(Draft& draft, Value& x, bool may_shard);

/// Within the limits of a launch. Only its `vectorize` may be refused.
void add_hand_schedule(Draft& draft, const Value& x);

}  // namespace meshfuse::fuzz
