#include "fuzz/sharded_layers.h"

#include <fmt/format.h>

#include "fuzz/placements.h"
#include "fuzz/random_ops.h"

namespace meshfuse::fuzz {
namespace {

/// Activations are clamped to whole numbers this small, so that sums are exact in any order and any layer's
/// result must equal the reference's.
constexpr double kLargestActivation = 2;

class LayerWriter {
 public:
  explicit LayerWriter(Draft& draft) : draft_(draft), draws_(draft.draws) {
    using Sizes = std::vector<int>;
    add_mesh_of(draft, draws_.one_of<Sizes>({{2}, {2}, {3}, {4}, {2, 2}, {2, 2}, {2, 3}}), draws_.chance(15));
    const std::vector<std::string>& axes = draft.meshes[0].axes;
    model_axis_ = axes.back();
    data_axis_ = axes.size() > 1 ? axes.front() : "None";
    dtype_ = draws_.one_of({DType::F32, DType::F32, DType::BF16, DType::BF16, DType::F16});
    is_even_ = draws_.chance(70);
    shape_ = {draft.extent(draws_.one_of({1, 2, 2, 3, 4})), length(), length()};
  }

  Value first_activation() { return squashed(input(dtype_, shape_, "shard=" + by_sequence())); }

  Value add_layer(const Value& x) {
    const auto layer =
        draws_.one_of({&LayerWriter::tensor_parallel, &LayerWriter::tensor_parallel,
                       &LayerWriter::gathered_weights, &LayerWriter::gathered_weights,
                       &LayerWriter::swapped_heads, &LayerWriter::small_sums, &LayerWriter::row_statistics});
    return (this->*layer)(x);
  }

 private:
  Extent length() {
    const int ranks = draft_.meshes[0].sizes.back();
    return draft_.extent(is_even_ ? ranks * draws_.one_of({1, 2, 2, 4, 8}) : draws_.between(1, 19));
  }
  std::string by_sequence() const { return list_text({data_axis_, model_axis_, "None"}); }
  std::string by_width() const { return list_text({data_axis_, "None", model_axis_}); }

  Value input(DType dtype, const Extents& shape, const std::string& placement) {
    Value x{{Accuracy::Whole, 4, placement.starts_with("partial")}, draft_.fresh_name('x'), dtype, shape};
    const std::string layout = draws_.chance(25) ? layout_options(draft_, x) : "";
    draft_.text += fmt::format("{} = input({}, {}, {}{})\n", x.name, name_of(dtype), shape_text(shape),
                               placement, layout);
    x.overwritable |= layout.empty();
    return draft_.tensors.emplace_back(x);
  }

  Value resharded(const Value& x, const std::string& shard) {
    return draft_.define(call_text("reshard", {draft_.use(x), shard}), x);
  }
  /// The compiler finds some collectives itself, and is told of others.
  Value perhaps_resharded(const Value& x, const std::string& shard) {
    return draws_.chance(60) ? resharded(x, shard) : x;
  }
  Value squashed(const Value& x) {
    const std::string limit = std::to_string(static_cast<int>(kLargestActivation));
    return converted(draft_,
                     draft_.define(call_text("clamp", {draft_.use(x), "-" + limit, limit}),
                                   {Accuracy::Whole, kLargestActivation}),
                     dtype_);
  }
  Value combined(const std::string& op, const Value& a, const Value& b) {
    Contents contents = either(a, b);
    contents.bound = op == "mul" ? a.bound * b.bound : a.bound + b.bound;
    return draft_.define(call_text(op, {draft_.use(a), draft_.use(b)}), contents);
  }
  /// It stays in the operands' type only where the sum of two such products is still exact there.
  Value product(const Value& a, const Value& b) {
    const Contents sums = sum_of({Accuracy::Whole, a.bound * b.bound}, a.shape.back().value, DType::F32);
    std::vector arguments{draft_.use(a), draft_.use(b)};
    if (2 * sums.bound + kLargestActivation > whole_range(a.dtype)) arguments.emplace_back("out_dtype=f32");
    return draft_.define(call_text("matmul", arguments), sums);
  }
  Value total(const std::string& op, const Value& x, const std::string& dims, bool keepdim) {
    return draft_.define(call_text(op, {draft_.use(x), dims, keepdim ? "keepdim=True" : "keepdim=False"}),
                         op == "sum" ? sum_of(x, element_count(x.shape), DType::F32) : Contents(x));
  }

  /// Megatron's: gather the sequence, multiply by columns and then by rows, and scatter the sum.
  Value tensor_parallel(const Value& x) {
    const Value whole = perhaps_resharded(x, list_text({data_axis_, "None", "None"}));
    const Extent inner = length();
    const auto branch = [&] {
      const auto up = [&] {
        return squashed(
            product(whole, input(dtype_, {shape_[2], inner}, "shard=[None, " + model_axis_ + "]")));
      };
      Value hidden = up();
      if (draws_.chance(40)) hidden = squashed(combined("mul", hidden, up()));
      return product(hidden, input(dtype_, {inner, shape_[2]}, "shard=[" + model_axis_ + ", None]"));
    };
    Value sum = branch();
    if (draws_.chance(40)) sum = combined("add", sum, branch());
    return squashed(combined("add", perhaps_resharded(sum, by_sequence()), x));
  }

  /// FSDP's: gather each weight, and now and then scatter its gradient and overwrite it.
  Value gathered_weights(const Value& first) {
    Value x = first;
    const std::string rows = "[" + draft_.meshes[0].axes.front() + ", None]";
    for (int count = draws_.one_of({1, 2, 2, 3}); count > 0; --count) {
      const Value weight = input(dtype_, {shape_[2], shape_[2]}, "shard=" + rows);
      const Value y = squashed(product(x, perhaps_resharded(weight, "[None, None]")));
      if (draws_.chance(40)) {
        const Value transposed = draft_.define(call_text("transpose", {x.name, "1", "2"}), x);
        const Value gradient =
            total("sum", converted(draft_, product(transposed, y), DType::F32), "0", false);
        const Value updated = combined("sub", weight, squashed(resharded(gradient, rows)));
        if (weight.overwritable) overwrite(weight, updated);
      }
      x = y;
    }
    return x;
  }

  void overwrite(const Value& old, const Value& updated) {
    draft_.text += fmt::format("output({}, into={})\n", draft_.use(updated), old.name);
    std::erase_if(draft_.tensors,
                  [&](const Value& x) { return x.name == old.name || x.name == updated.name; });
  }

  /// Ulysses's: three projections trade their split of the sequence for one of the width, and one trades
  /// back.
  Value swapped_heads(const Value& x) {
    const auto projected = [&] {
      const Value y = product(x, input(dtype_, {shape_[2], shape_[2]}, "shard=[None, None]"));
      return squashed(resharded(y, by_width()));
    };
    const Value q = projected(), k = projected(), v = projected();
    const Value scores = total("amax", combined("mul", q, k), "1", true);
    return squashed(resharded(combined("add", v, scores), by_sequence()));
  }

  /// The gradients of biases and gains: many small sums of several types, which nothing waits for.
  Value small_sums(const Value& x) {
    for (int count = draws_.one_of({2, 3, 5, 8}); count > 0; --count) {
      const DType dtype = draws_.one_of({DType::F32, DType::F32, DType::F32, DType::BF16, DType::I32});
      const Value sum = draws_.chance(50)
                            ? input(dtype, {draft_.random_extent(70)}, "partial=[" + model_axis_ + "]")
                            : total("sum", combined("mul", x, input(DType::F32, {shape_[2]}, "shard=[None]")),
                                    "[0, 1]", false);
      const Value whole = resharded(sum, "[None]");
      if (draws_.chance(70)) draft_.define(call_text("abs", {draft_.use(whole)}), whole);
    }
    return x;
  }

  /// Statistics of different kinds over rows that are split among the ranks.
  Value row_statistics(const Value& x) {
    const Value split = converted(draft_, resharded(x, by_width()), DType::F32);
    Value y = split;
    for (const char* op : {"amax", "sum", "amin"}) {
      if (draws_.chance(75)) y = combined("sub", y, total(op, split, "2", true));
    }
    if (draws_.chance(30)) random_normalization(draft_, split);
    return squashed(resharded(y, by_sequence()));
  }

  Draft& draft_;
  harness::Draws& draws_;
  std::string model_axis_, data_axis_;
  DType dtype_;
  bool is_even_;
  Extents shape_;
};

}  // namespace

void add_sharded_layers(Draft& draft, const std::function<void(const Value&)>& stir) {
  LayerWriter writer(draft);
  // Two chains that share nothing give each other's collectives something to hide behind.
  std::vector<Value> chains{writer.first_activation()};
  if (draft.draws.chance(40)) chains.push_back(writer.first_activation());
  // A gradient triples the program, and every rank of every call searches for its shardings anew.
  int layers = draft.is_differentiated ? draft.draws.one_of({1, 1, 2}) : draft.draws.one_of({1, 2, 2, 3, 4});
  for (; layers > 0; --layers) {
    Value& x = chains[draft.draws.index(chains.size())];
    x = writer.add_layer(x);
    if (draft.draws.chance(30)) stir(x);
  }
}

}  // namespace meshfuse::fuzz
