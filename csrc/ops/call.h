#pragma once

#include <concepts>
#include <initializer_list>

#include "ops/access.h"

namespace meshfuse::ops {

/// An argument of an API call, as it will be recorded, and the fusion that it belongs to. Calls are recorded
/// so that `write_program` can write them out again.
struct Passed {
  // NOLINTBEGIN(google-explicit-constructor)
  Passed(const Tensor& tensor);
  Passed(const Size& size);
  Passed(const Operand& operand);
  Passed(const Mesh& mesh);
  Passed(const Shard& shard);
  Passed(const Partial& partial);
  Passed(const std::string& text) : argument{text} {}
  Passed(DType dtype) : argument{dtype} {}
  Passed(ParallelType type) : argument{type} {}
  template <std::integral T>
  Passed(T value) : Passed(Operand(value)) {}
  template <typename T>
  Passed(const std::optional<T>& maybe) {
    if (maybe) *this = Passed(*maybe);
  }
  template <typename T>
  Passed(const std::vector<T>& items) : argument{Argument::List()} {
    for (const T& item : items) append(Passed(item));
  }
  // NOLINTEND(google-explicit-constructor)

  Argument argument;
  Builder* owner = nullptr;

 private:
  void append(Passed item);
};

Passed keyword(std::string_view name, Passed value);

/// One call of the public API: finds the fusion that its arguments share, and records it on success. A
/// call that is made while another is in progress is part of that one: it is not recorded, and its refusals
/// carry the outer name.
class Call {
 public:
  Call(std::string_view function, std::initializer_list<Passed> arguments, Builder* owner = nullptr);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { --builder_->calls_in_progress; }

  Builder& builder() const { return *builder_; }
  /// Refuses a number.
  TensorId tensor(const Tensor& x) const;
  TensorId operand(const Operand& x) const;
  Expr size(const Size& size) const { return builder_->canonical(Access::expr(size)); }
  Shape shape(const std::vector<Size>& sizes) const;

  /// One more for the record, which is known only once the op is built.
  void record_argument(Passed passed) { statement_.arguments.push_back(std::move(passed.argument)); }
  /// Records an op. Its result is always a new tensor, which can take its own name and schedule.
  Tensor finish(TensorId result);
  /// The same for an op whose results come as a list.
  std::vector<Tensor> finish_all(std::vector<TensorId> results);
  void record(Statement::Kind kind, int result);

 private:
  TensorId as_new_tensor(TensorId result, bool is_taken);

  Builder* builder_;
  Statement statement_;
  TensorId first_new_ = 0;
};

}  // namespace meshfuse::ops
