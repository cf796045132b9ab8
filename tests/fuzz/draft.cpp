#include "fuzz/draft.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "fuzz/external_ops.h"
#include "fuzz/placements.h"
#include "support/dtype.h"

namespace meshfuse::fuzz {

using enum DType;

std::string Draft::fresh_name(char initial) {
  if (names == 8 || names == 16 || names == 32 || names == 64) ++names;  // f16 or i32 would hide a dtype
  return initial + std::to_string(names++);
}

Extent Draft::extent(std::int64_t value) {
  if (!draws.chance(25)) return {value};
  const std::string name = fresh_name('n');
  text += fmt::format("{} = dim({})\n", name, value);
  return {value, name};
}

Extent Draft::random_extent(std::int64_t limit) {
  if (draws.chance(2)) return extent(0);
  const std::int64_t value =
      draws.chance(75)
          ? draws.one_of({1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 13, 16, 16})
          : draws.one_of({17, 24, 31, 32, 33, 40, 64, 65, 67, 96, 127, 128, 130, 256, 257, 1024});
  return extent(value <= limit ? value : draws.between(1, std::max<std::int64_t>(limit, 1)));
}

DType Draft::random_dtype() {
  return draws.one_of({F32, F32,    F32,    F32, F32, BF16, BF16, BF16, F16, F16,
                       F64, F8E4M3, F8E5M2, I64, I32, I32,  I16,  I8,   U8,  Bool});
}

Value Draft::number(bool whole) {
  Value number{{whole ? Accuracy::Whole : Accuracy::Exact, 3}};
  number.name = whole ? draws.one_of({"0", "1", "2", "3", "-1", "-2"})
                      : draws.one_of({"0.5", "0.1", "-1.5", "2.0", "1.0", "0.0"});
  if (draws.chance(70)) return number;
  const std::string name = fresh_name('k');
  text += fmt::format("{} = scalar({})\n", name, number.name);
  number.name = name;
  return number;
}

// The initials are those that check.h explains.
Value Draft::input(DType dtype, const Extents& shape) {
  if (is_floating(dtype) && draws.chance(15)) return declare('f', dtype, shape, {Accuracy::Exact, 4});
  const char initial = is_floating(dtype) && draws.chance(8) ? 's' : 'x';
  has_infinities |= initial == 's';
  return declare(initial, dtype, shape, {Accuracy::Whole, dtype == U8 ? 255. : (dtype == Bool ? 1. : 4.)});
}

Value Draft::index_input(const Extents& shape) {
  return declare('i', draws.one_of({I64, I64, I32, I16, U8}), shape, {Accuracy::Whole, 0x1p40});
}

Value Draft::declare(char initial, DType dtype, const Extents& shape, Contents contents) {
  Value x{contents, fresh_name(initial), dtype, shape};
  const bool by_steps = x.rank() > 0 && draws.chance(12);
  const std::string sharding = by_steps && draws.chance(60) ? "" : sharding_options(*this, x, "shard=");
  const std::string layout = by_steps ? "" : layout_options(*this, x);
  text +=
      fmt::format("{} = input({}, {}{}{})\n", x.name, name_of(dtype), shape_text(shape), sharding, layout);
  if (by_steps) add_domain_steps(*this, x, sharding.empty());
  x.overwritable |= by_steps;
  return tensors.emplace_back(x);
}

Value Draft::define(const std::string& expression, Contents contents) {
  const auto description_of = [&] {
    return read_with_external_ops(fmt::format("{}probe = {}\noutput(probe)\n", text, expression))
        .outputs()
        .back();
  };
  OutputDescription description;
  try {
    description = description_of();
  } catch (const std::exception&) {
    text += fmt::format("refused = {}\noutput(refused)\n", expression);
    throw;
  }
  Value y{contents, {}, description.dtype};
  for (const Size& size : description.shape) {
    // Programs cannot spell the functions that a size may print with.
    const std::string spelling = size.to_string();
    y.shape.push_back({size.evaluate()});
    if (spelling.find_first_of("(/") == std::string::npos) y.shape.back().text = spelling;
  }
  if (!is_floating(y.dtype)) {
    const double range = whole_range(y.dtype);
    static_cast<Contents&>(y) = {Accuracy::Whole, y.dtype == U8 ? range : std::min(y.bound, range), y.summed};
  } else if (y.accuracy == Accuracy::Whole && y.bound > whole_range(compute_type(y.dtype))) {
    y.accuracy = y.summed ? Accuracy::Rounded : Accuracy::Exact;
  }
  y.name = fresh_name(y.accuracy == Accuracy::Rounded ? 'r' : 'v');
  text += fmt::format("{} = {}\n", y.name, expression);
  return tensors.emplace_back(y);
}

std::string Draft::use(const Value& value) {
  for (Value& tensor : tensors) tensor.used |= tensor.name == value.name;
  return value.name;
}

std::int64_t element_count(const Extents& shape) {
  std::int64_t count = 1;
  for (const Extent& extent : shape) count *= extent.value;
  return count;
}

bool same_extents(const Extents& a, const Extents& b) {
  return std::ranges::equal(a, b, {}, &Extent::value, &Extent::value);
}

double whole_range(DType dtype) {
  switch (dtype) {
    case F64: return 0x1p53;
    case F32: return 0x1p24;
    case F16: return 2048;
    case BF16:
    case U8: return 256;
    case F8E4M3: return 16;
    case F8E5M2: return 8;
    case Bool: return 1;
    default: return std::ldexp(1, (8 * size_of(dtype)) - 1);
  }
}

bool may_be_partial(const Value& x) {
  return x.dtype != Bool && x.accuracy == Accuracy::Whole && x.bound <= whole_range(x.dtype);
}

std::string spelled(DType dtype) { return std::string(name_of(dtype)); }

std::string list_text(const std::vector<std::string>& items) {
  return fmt::format("[{}]", fmt::join(items, ", "));
}

std::string list_text(const std::vector<int>& items) { return fmt::format("[{}]", fmt::join(items, ", ")); }

std::string shape_text(const Extents& shape) {
  std::vector<std::string> items(shape.size());
  std::ranges::transform(shape, items.begin(), &Extent::text);
  return list_text(items);
}

std::string call_text(const std::string& function, const std::vector<std::string>& arguments) {
  return fmt::format("{}({})", function, fmt::join(arguments, ", "));
}

}  // namespace meshfuse::fuzz
