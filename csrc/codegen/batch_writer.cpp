// A batch gives each of its parts a range of blocks. Its one parameter is a table, so nothing is allocated or
// copied beside the launch, and a CUDA graph captures all of it. For parts of 40, 2 and 7 blocks, of which
// the first two run the same body:
//
//   word 0        3                                   the number of parts
//   words 1-3     {0, 4, 0} {40, 7, 0} {42, 10, 1}    each one's first block, first word and body
//   words 4-6     x0, y0, 5000                        its arguments, and constants that differ among parts
//   words 7-9     x1, y1, 250
//   words 10-11   a, b
//
// A block finds its part by bisection, reads that part's words, and works out the block and thread indices
// that the part would have had in a launch of its own. The text depends on the bodies, and on the size of the
// table, which is rounded up; so it is the same for most numbers of parts.
#include "codegen/batch_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>

#include "support/check.h"

namespace meshfuse::codegen {
namespace {

using lower::KernelParameter;
using Parts = std::span<const GeneratedKernel* const>;

/// The constants of a body that are not the same in all its parts. Those that are always equal to each other
/// share their words.
struct TabledConstants {
  std::vector<size_t> distinct;           ///< positions in KernelBody::constants
  std::vector<std::optional<int>> slots;  ///< by such a position: one in `distinct`

  explicit TabledConstants(Parts parts) {
    const std::vector<KernelBody::Constant>& constants = parts[0]->body->constants;
    std::map<std::pair<bool, std::vector<int64_t>>, int> known;
    for (size_t i = 0; i < constants.size(); ++i) {
      std::vector<int64_t> values;
      for (const GeneratedKernel* part : parts) values.push_back(part->body->constants[i].value);
      std::optional<int>& slot = slots.emplace_back();
      if (std::ranges::count(values, values[0]) == std::ssize(values)) continue;
      const auto [entry, is_new] =
          known.try_emplace({constants[i].is_divisor, std::move(values)}, std::ssize(distinct));
      if (is_new) distinct.push_back(i);
      slot = entry->second;
    }
  }
};

/// The dims of a kernel's grid that it has an index for.
std::vector<size_t> grid_dims_of(const GeneratedKernel& kernel) {
  std::vector<size_t> dims;
  for (size_t d = 0; d < kernel.grid.size(); ++d) {
    if (!kernel.body->launch_indices.at(d).empty()) dims.push_back(d);
  }
  return dims;
}

class BatchWriter {
 public:
  BatchWriter(Parts parts, int threads) : parts_(parts), threads_(threads) {
    result_.parameters.resize(1 + parts.size());
    result_.parameters[0] = {.name = "parts", .value = std::ssize(parts)};
  }

  GeneratedKernel write(int max_words, int step_id) {
    for (size_t first = 0, end = 0; first < parts_.size(); first = end) {
      const std::string key = body_key(*parts_[first]);
      while (end < parts_.size() &&
             (parts_[end]->body == parts_[first]->body || body_key(*parts_[end]) == key))
        ++end;
      add_body(parts_.subspan(first, end - first), end == parts_.size());
    }
    constexpr size_t kLeastWords = 32;
    MESHFUSE_ASSERT(std::ssize(result_.parameters) <= max_words);
    result_.parameters.resize(
        std::min<size_t>(std::bit_ceil(std::max(result_.parameters.size(), kLeastWords)), max_words));
    result_.grid = {next_block_, 1, 1};
    result_.block = {threads_, 1, 1};
    result_.function = "batch_kernel";
    result_.readable_names[result_.function] = result_.name = fmt::format("step{}_batch", step_id);
    const std::string function = fmt::format(
        "KERNEL({}) void {}(TABLE({}) table) {{\n"
        "  const Part part = part_of_block(table, blockIdx.x);\n"
        "  const i32 at = part.first_word;\n"
        "{}}}\n",
        threads_, result_.function, result_.parameters.size(), text_);
    result_.set_source(function);
    return std::move(result_);
  }

 private:
  /// How many of a kernel's own blocks run in one of the batch.
  int blocks_in_one(const GeneratedKernel& kernel) const { return threads_ / kernel.threads(); }

  void add_body(Parts parts, bool is_last) {
    const TabledConstants tabled(parts);
    for (const GeneratedKernel* part : parts) add_words(*part, tabled);
    const std::string label = fmt::format("body{}", bodies_);
    result_.readable_names[label] = caption(parts);
    const std::string test = is_last ? "" : fmt::format("if (part.body == {}) ", bodies_);
    text_ += fmt::format("  {}{}{{  // {}\n", bodies_ > 0 ? "else " : "", test, label);
    write_body(*parts[0], tabled);
    text_ += "  }\n";
    ++bodies_;
  }

  /// Says which tensors a body writes.
  static std::string caption(Parts parts) {
    constexpr size_t kMostNames = 8;
    std::vector<std::string_view> names;
    for (const GeneratedKernel* part : parts) {
      for (const KernelParameter& parameter : part->parameters) {
        if (parameter.kind == KernelParameter::Kind::Pointer && parameter.written)
          names.push_back(parameter.name);
      }
    }
    const size_t shown = std::min(names.size(), kMostNames);
    return fmt::format("{}, for {}{}", parts[0]->scheduler, fmt::join(std::span(names).first(shown), ", "),
                       shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
  }

  /// In the order in which `write_body` reads them.
  void add_words(const GeneratedKernel& part, const TabledConstants& tabled) {
    MESHFUSE_ASSERT(part.needs_whole_block() ? part.threads() == threads_ : part.threads() <= threads_);
    std::vector<KernelParameter>& words = result_.parameters;
    words[1 + parts_added_] = {
        .dtype = DType::I64,
        .name = fmt::format("part{}", parts_added_),
        .value = next_block_ + (std::ssize(words) << 32 | static_cast<int64_t>(bodies_) << 48)};
    ++parts_added_;
    words.insert(words.end(), part.parameters.begin(), part.parameters.end());
    const auto add_divisor = [&](const std::string& name, const Expr& value) {
      words.push_back({.name = name, .value = value});
      words.push_back({.kind = KernelParameter::Kind::Divisor, .name = name + "_divisor", .value = value});
    };
    for (size_t slot = 0; slot < tabled.distinct.size(); ++slot) {
      const auto [value, is_divisor] = part.body->constants[tabled.distinct[slot]];
      const std::string name = fmt::format("constant{}", slot);
      if (is_divisor) add_divisor(name, value);
      if (!is_divisor) words.push_back({.dtype = part.body->index_type, .name = name, .value = value});
    }
    const Expr blocks = product(part.grid);
    if (part.threads() < threads_) words.push_back({.name = "blocks", .value = blocks});
    const std::vector<size_t> dims = grid_dims_of(part);
    for (size_t i = 0; i + 1 < dims.size(); ++i)
      add_divisor(fmt::format("grid{}", dims[i]), part.grid.at(dims[i]));

    next_block_ = next_block_ + ceil_div(blocks, blocks_in_one(part));
    result_.synchronizes = result_.synchronizes || part.synchronizes;
    result_.shared_bytes = std::max(result_.shared_bytes, part.shared_bytes);
    result_.scheduler = parts_added_ == 1 || result_.scheduler == part.scheduler ? part.scheduler : "several";
  }

  template <typename... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    text_ += "    " + fmt::format(text, std::forward<Args>(args)...) + "\n";
  }

  /// The text that reads the part's next word.
  std::string next_word(std::string_view type) {
    return fmt::format("argument<{}>(table, at + {})", type, words_read_++);
  }

  void read_divisor(std::string_view name) {
    const std::string value = next_word("i32");
    line("const TabledDivisor {}{{{}, {}}};", name, value, next_word("Divisor"));
  }

  void write_body(const GeneratedKernel& kernel, const TabledConstants& tabled) {
    const KernelBody& body = *kernel.body;
    words_read_ = 0;
    for (const auto& [type, identifier] : body.parameters)
      line("const auto {} = {};", identifier, next_word(type));
    for (size_t slot = 0; slot < tabled.distinct.size(); ++slot) {
      if (body.constants[tabled.distinct[slot]].is_divisor) {
        read_divisor(fmt::format("constant{}", slot));
      } else {
        line("const auto constant{} = {};", slot, next_word(name_of(body.index_type)));
      }
    }
    write_launch_indices(kernel);
    const std::string statements = body.statements(
        [&](size_t i) { return tabled.slots[i] ? fmt::format("constant{}", *tabled.slots[i]) : ""; });
    for (size_t start = 0, end = 0; start < statements.size(); start = end) {
      end = statements.find('\n', start) + 1;
      text_.append("  ").append(statements, start, end - start);
    }
  }

  void write_launch_indices(const GeneratedKernel& kernel) {
    const KernelBody& body = *kernel.body;
    const std::string_view type = name_of(body.index_type);
    const int own_threads = kernel.threads();
    if (own_threads == threads_) {
      line("i32 own_block = blockIdx.x - part.first_block;");
    } else {
      line("i32 own_block = (blockIdx.x - part.first_block) * {} + threadIdx.x / {};", blocks_in_one(kernel),
           own_threads);
      const int used = blocks_in_one(kernel) * own_threads;
      line("if (own_block >= {}{}) return;", next_word("i32"),
           used < threads_ ? fmt::format(" || threadIdx.x >= {}", used) : "");
    }
    const std::vector<size_t> dims = grid_dims_of(kernel);
    for (const size_t d : dims) {
      if (d == dims.back()) {
        line("const {} {} = own_block;", type, body.launch_indices.at(d));
        break;
      }
      read_divisor(fmt::format("grid{}", d));
      line("const {} {} = tabled_rem(own_block, grid{});", type, body.launch_indices.at(d), d);
      line("own_block = tabled_quot(own_block, grid{});", d);
    }
    int stride = 1;
    for (size_t d = 0; d < kernel.block.size(); stride *= kernel.block.at(d++)) {
      if (body.launch_indices.at(3 + d).empty()) continue;
      line("const {} {} = threadIdx.x{}{};", type, body.launch_indices.at(3 + d),
           stride > 1 ? fmt::format(" / {}", stride) : "",
           stride * kernel.block.at(d) < threads_ ? fmt::format(" % {}", kernel.block.at(d)) : "");
    }
  }

  Parts parts_;
  int threads_;
  size_t parts_added_ = 0;
  int bodies_ = 0, words_read_ = 0;
  Expr next_block_ = 0;
  std::string text_;
  GeneratedKernel result_;
};

}  // namespace

std::string body_key(const GeneratedKernel& kernel) {
  const KernelBody& body = *kernel.body;
  std::string key = fmt::format("{} {} {}\n", name_of(body.index_type), fmt::join(kernel.block, ","),
                                fmt::join(body.launch_indices, ","));
  for (const auto& [type, identifier] : body.parameters)
    key.append(type).append(" ").append(identifier) += ',';
  return key + body.pattern;
}

int words_in_table(Parts kernels) {
  const GeneratedKernel& kernel = *kernels[0];
  // A word in the directory, one for its blocks, and two for each dim of its grid but the last.
  size_t words = kernel.parameters.size() + 2 * std::max<size_t>(grid_dims_of(kernel).size(), 1);
  for (const size_t constant : TabledConstants(kernels).distinct)
    words += kernel.body->constants[constant].is_divisor ? 2 : 1;
  return static_cast<int>(words);
}

GeneratedKernel write_batch(Parts parts, int threads, int max_words, int step_id) {
  return BatchWriter(parts, threads).write(max_words, step_id);
}

}  // namespace meshfuse::codegen
