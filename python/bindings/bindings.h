#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "meshfuse/device.h"
#include "meshfuse/tensor.h"

namespace meshfuse::python {

namespace nb = nanobind;
using namespace nb::literals;

/// For calls that compile or wait, and touch no Python object meanwhile.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// Python passes streams and other handles as integers.
inline void* pointer_from(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// In this order, so that each signature names types that are known already.
void bind_fusion(nb::module_& m);
void bind_ops(nb::module_& m);
void bind_device(nb::module_& m);
void bind_reference(nb::module_& m);
void bind_external_ops(nb::module_& m);
void bind_program_text(nb::module_& m);
void bind_communicator(nb::module_& m);
void bind_piece(nb::module_& m);
void bind_link_model(nb::module_& m);
void bind_plan_description(nb::module_& m);
void bind_planner(nb::module_& m);
void bind_passes(nb::module_& m);
void bind_executor(nb::module_& m);
void bind_torch_calls(nb::module_& m);
void bind_profiling(nb::module_& m);

}  // namespace meshfuse::python

// NOLINTBEGIN(readability-identifier-naming): nanobind chooses these names.
namespace nanobind::detail {

/// Tells the stubs that an int converts to a Size.
template <>
struct type_caster<meshfuse::Size> : type_caster_base<meshfuse::Size> {
  static constexpr auto Name = const_name<meshfuse::Size>() + io_name(" | int", "");
};

template <>
struct type_caster<meshfuse::Operand> {
  using Value = meshfuse::Operand;
  static constexpr auto Name = const_name("meshfuse._core.Tensor | meshfuse._core.Size | float");
  template <class T>
  using Cast = movable_cast_t<T>;
  template <class T>
  static constexpr bool can_cast() {
    return true;
  }

  bool from_python(handle source, std::uint32_t flags, cleanup_list* cleanup) noexcept {
    if (isinstance<meshfuse::Tensor>(source)) {
      value = *inst_ptr<meshfuse::Tensor>(source);
    } else if (isinstance<meshfuse::Size>(source)) {
      value = *inst_ptr<meshfuse::Size>(source);
    } else {
      make_caster<meshfuse::Number> number;
      if (!number.from_python(source, flags, cleanup)) return false;
      value = static_cast<meshfuse::Number&>(number);
    }
    return true;
  }
  explicit operator Value&() { return value; }
  explicit operator Value&&() { return std::move(value); }

  Value value = 0;
};

}  // namespace nanobind::detail
// NOLINTEND(readability-identifier-naming)
