// A kernel holds bf16, f16 and fp8 as integers, and computes on them in f32. Each op still rounds its result
// to its own type. For y = (a + b) * c in bf16:
//
//   t = from_bf16(a) + from_bf16(b)
//   u = round_bf16(t) * from_bf16(c)
//   y = to_bf16(u)                      which rounds by itself, so u needs no round_bf16
//
// A value that is only copied keeps its bits, and is never converted.
#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "lower/passes.h"
#include "support/dtype.h"

namespace meshfuse::lower {
namespace {

/// Up to three forms of a narrow value. All are made, and dead code removal keeps those in use.
struct Forms {
  ValueRef bits;       ///< as stored
  ValueRef wide;       ///< the same number in f32
  ValueRef unrounded;  ///< an f32 that rounds to it
  bool is_copy;        ///< `bits` came from memory, at no cost
};

DType storage_type(DType dtype) { return size_of(dtype) == 1 ? DType::U8 : DType::I16; }

bool is_bitcast(const Let& let) {
  const auto* op = std::get_if<ir::Pointwise>(&let.operation);
  return op != nullptr && op->kind == ir::PointwiseKind::Bitcast;
}

class NarrowLegalizer {
 public:
  explicit NarrowLegalizer(Kernel kernel)
      : kernel_(std::move(kernel)), roles_(kernel_.buffers.size(), Role::Untouched) {}

  Kernel run() {
    choose_roles();
    kernel_.body = rewrite(std::move(kernel_.body));
    return std::move(kernel_);
  }

 private:
  enum class Role : std::uint8_t {
    Untouched,
    Bits,
    Wide,      ///< registers that never meet memory: unpacking them would be wasted work
    Outgoing,  ///< registers of results, converted two at a time on their way out
  };

  void choose_roles() {
    std::vector<bool> moved(roles_.size());
    std::vector<bool> computed(roles_.size());
    std::vector<bool> copies(kernel_.value_types.size());
    bool bits_matter = false;  // a trip through f32 changes those of a NaN
    walk(std::as_const(kernel_.body), [&](const Statement& statement) {
      if (const auto* move = statement.as<Move>())
        moved[move->registers.buffer()] = moved[move->memory.buffer()] = true;
      if (const auto* let = statement.as<Let>()) {
        definitions_.emplace(let->value, *let);
        const auto* op = std::get_if<ir::Pointwise>(&let->operation);
        const auto* read = std::get_if<Read>(&let->operation);
        const bool selects_copies = op != nullptr && op->kind == ir::PointwiseKind::Where &&
                                    copies[let->operands[1]] && copies[let->operands[2]];
        copies[let->value] = read != nullptr ? moved[read->from.buffer()]
                                             : op == nullptr || selects_copies || is_bitcast(*let);
        bits_matter |= is_bitcast(*let) && size_of(kernel_.value_types[let->value]) < 4;
      }
      if (const auto* write = statement.as<Write>()) {
        computed[write->to.buffer()] = !copies[write->value];
        ++writes_[write->to.buffer()];
      }
    });
    for (size_t i = 0; i < roles_.size(); ++i) {
      Buffer& buffer = kernel_.buffers[i];
      original_.push_back(buffer.dtype);
      if (!is_narrow_float(buffer.dtype)) continue;
      const bool pairs_up = computed[i] && product(buffer.shape).value() % 2 == 0;
      const bool stays_in_registers = !moved[i] && buffer.space == schedule::MemorySpace::Registers;
      roles_[i] = stays_in_registers ? (bits_matter ? Role::Bits : Role::Wide)
                  : pairs_up         ? Role::Outgoing
                                     : Role::Bits;
      buffer.dtype = roles_[i] == Role::Bits ? storage_type(buffer.dtype) : DType::F32;
    }
  }

  ValueRef add(Block& out, DType dtype, decltype(Let::operation) operation, std::vector<ValueRef> operands) {
    const ValueRef value = kernel_.add_value(dtype);
    out.push_back({Let{value, std::move(operation), std::move(operands)}});
    return value;
  }
  ValueRef convert(Block& out, std::string_view how, DType narrow, DType result, ValueRef value) {
    return add(out, result, Call{fmt::format("{}_{}", how, name_of(narrow))}, {value});
  }

  Forms narrow_let(Block& out, Let let, DType dtype) {
    const DType storage = storage_type(dtype);
    const auto* read = std::get_if<Read>(&let.operation);
    if (is_bitcast(let) || (read != nullptr && roles_[read->from.buffer()] == Role::Bits)) {
      const ValueRef bits =
          is_bitcast(let) ? let.operands[0] : add(out, storage, std::move(let.operation), {});
      const ValueRef wide = convert(out, "from", dtype, DType::F32, bits);
      return {bits, wide, wide, true};
    }
    const auto* op = std::get_if<ir::Pointwise>(&let.operation);
    if (op == nullptr) {
      const ValueRef wide = add(out, DType::F32, std::move(let.operation), {});
      return {convert(out, "to", dtype, storage, wide), wide, wide, read == nullptr};
    }
    if (op->kind == ir::PointwiseKind::Where && forms_.contains(let.operands[1]) &&
        forms_.contains(let.operands[2])) {
      const Forms a = forms_.at(let.operands[1]);
      const Forms b = forms_.at(let.operands[2]);
      const auto pick = [&](DType type, ValueRef Forms::* form) {
        return add(out, type, *op, {let.operands[0], a.*form, b.*form});
      };
      const ValueRef unrounded = pick(DType::F32, &Forms::unrounded);
      if (!a.is_copy || !b.is_copy)
        return {convert(out, "to", dtype, storage, unrounded), pick(DType::F32, &Forms::wide), unrounded,
                false};
      return {pick(storage, &Forms::bits), unrounded, unrounded, true};
    }
    widen(let.operands);
    const bool is_free =
        op->kind == ir::PointwiseKind::Cast && kernel_.value_types[let.operands[0]] == DType::F32;
    const ValueRef unrounded = is_free ? let.operands[0] : add(out, DType::F32, *op, let.operands);
    return {convert(out, "to", dtype, storage, unrounded),
            convert(out, "round", dtype, DType::F32, unrounded), unrounded, false};
  }

  void widen(std::vector<ValueRef>& values) const {
    for (ValueRef& value : values) value = forms_.contains(value) ? forms_.at(value).wide : value;
  }

  /// `x`, if the value is `op(x, limit)`.
  std::optional<ValueRef> before(ir::PointwiseKind op, double limit, ValueRef value) const {
    const auto found = definitions_.find(value);
    const auto* made_by =
        found == definitions_.end() ? nullptr : std::get_if<ir::Pointwise>(&found->second.operation);
    if (made_by == nullptr || made_by->kind != op) return std::nullopt;
    const auto* literal = std::get_if<Literal>(&definitions_.at(found->second.operands[1]).operation);
    return literal != nullptr && literal->value == Number(limit) ? std::optional(found->second.operands[0])
                                                                 : std::nullopt;
  }

  /// What to leave in Outgoing registers. The conversion to e4m3 saturates by itself, so a clamp to its range
  /// is left to that, which saves four instructions an element.
  ValueRef outgoing(BufferRef registers, ValueRef unrounded) {
    if (original_[registers] != DType::F8E4M3 || writes_.at(registers) != 1) return unrounded;
    const double largest = 448;
    std::optional<ValueRef> raw = before(ir::PointwiseKind::Minimum, largest, unrounded);
    if (raw) raw = before(ir::PointwiseKind::Maximum, -largest, *raw);
    if (!raw || forms_.contains(*raw)) return unrounded;
    unclamped_.insert(registers);
    return *raw;
  }

  /// The bits of Outgoing registers, made just before the statement that first moves them.
  void pack_outgoing(Block& out, const Statement& statement, const std::vector<BufferRef>& declared_here) {
    walk(statement, [&](const Statement& inner) {
      const auto* move = inner.as<Move>();
      if (move == nullptr) return;
      const BufferRef wide = move->registers.buffer();
      const bool is_complete = std::ranges::count(declared_here, wide) > 0;
      if (roles_[wide] != Role::Outgoing || packed_.contains(wide) || !is_complete) return;
      Buffer bits = kernel_.buffers[wide];
      bits.name += "_bits";
      bits.dtype = storage_type(original_[wide]);
      const BufferRef packed = packed_[wide] = kernel_.add_buffer(std::move(bits));
      out.push_back({Declare{packed}});
      const std::string pack = fmt::format(
          "pack_lanes<pack_{}{}>", unclamped_.contains(wide) ? "clamped_" : "", name_of(original_[wide]));
      const auto all_of = [&](BufferRef buffer, AccessMask mask) {
        const Buffer& whole = kernel_.buffers[buffer];
        return AccessPointer(kernel_.buffers, buffer, whole.dtype, std::vector<Expr>(whole.shape.size(), 0),
                             whole.shape, mask);
      };
      out.push_back({Invoke{pack, {all_of(packed, AccessMask::Write), all_of(wide, AccessMask::Read)}}});
    });
  }

  Block rewrite(Block block) {
    Block out;
    std::vector<BufferRef> declared_here;
    for (Statement& statement : block) {
      if (const auto* declare = statement.as<Declare>()) declared_here.push_back(declare->buffer);
      if (std::ranges::any_of(declared_here,
                              [&](BufferRef buffer) { return roles_[buffer] == Role::Outgoing; }))
        pack_outgoing(out, statement, declared_here);
      for (AccessPointer* pointer : statement.pointers()) {
        const auto packed = packed_.find(pointer->buffer());
        *pointer =
            pointer->into(kernel_.buffers, packed != packed_.end() ? packed->second : pointer->buffer());
      }
      if (Block* body = statement.body()) *body = rewrite(std::move(*body));
      if (auto* let = statement.as<Let>()) {
        if (const DType dtype = kernel_.value_types[let->value]; is_narrow_float(dtype)) {
          forms_.emplace(let->value, narrow_let(out, *let, dtype));
          continue;
        }
        if (is_bitcast(*let) && forms_.contains(let->operands[0]))
          let->operands = {forms_.at(let->operands[0]).bits};
        widen(let->operands);
      } else if (auto* write = statement.as<Write>(); write != nullptr && forms_.contains(write->value)) {
        const Forms& forms = forms_.at(write->value);
        const Role role = roles_[write->to.buffer()];
        write->value = role == Role::Bits   ? forms.bits
                       : role == Role::Wide ? forms.wide
                                            : outgoing(write->to.buffer(), forms.unrounded);
      }
      out.push_back(std::move(statement));
    }
    return out;
  }

  Kernel kernel_;
  std::vector<Role> roles_;
  std::vector<DType> original_;
  std::unordered_map<ValueRef, Forms> forms_;
  std::unordered_map<BufferRef, BufferRef> packed_;
  std::unordered_map<ValueRef, Let> definitions_;  ///< as they were before this pass
  std::unordered_map<BufferRef, int> writes_;      ///< how many statements write each
  std::unordered_set<BufferRef> unclamped_;        ///< Outgoing registers whose values have yet to be clamped
};

}  // namespace

Kernel legalize_narrow_floats(Kernel kernel) { return NarrowLegalizer(std::move(kernel)).run(); }

}  // namespace meshfuse::lower
