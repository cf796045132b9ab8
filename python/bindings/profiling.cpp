#include "meshfuse/profiling.h"

#include <cstring>

#include "bindings.h"
#include "meshfuse/emulator_time.h"

namespace meshfuse::python {
namespace {

/// While it lives, this thread's steps are launched inside the context managers that a function makes.
class StepRanges final : public StepObserver {
 public:
  explicit StepRanges(nb::callable make_range)
      : make_range_(std::move(make_range)), outer_(observe_steps(this)) {}
  ~StepRanges() override { observe_steps(outer_); }
  StepRanges(const StepRanges&) = delete;
  StepRanges& operator=(const StepRanges&) = delete;

  void begin_step(const char* title) noexcept override {
    const nb::gil_scoped_acquire gil;
    open_.emplace_back();
    try {
      const auto length = static_cast<Py_ssize_t>(std::strlen(title));
      nb::object range = make_range_(nb::steal(PyUnicode_DecodeUTF8(title, length, "backslashreplace")));
      range.attr("__enter__")();
      open_.back() = std::move(range);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(make_range_);
    }
  }

  void end_step() noexcept override {
    const nb::gil_scoped_acquire gil;
    try {
      if (open_.back()) open_.back().attr("__exit__")(nb::none(), nb::none(), nb::none());
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(make_range_);
    }
    open_.pop_back();
  }

 private:
  nb::callable make_range_;
  StepObserver* outer_;
  std::vector<nb::object> open_;  ///< several where an external op runs a fusion; null if it failed to open
};

}  // namespace

void bind_profiling(nb::module_& m) {
  m.def(
      "observe_steps",
      [](const nb::callable& make_range, const nb::callable& work) {
        const StepRanges ranges(make_range);
        return work();
      },
      "make_range"_a, "work"_a,
      "Returns `work()`. Each step that it launches on this thread is launched in `with make_range(title)`.");
  m.def("emulator_seconds", &emulator_seconds, "The time that this thread has spent emulating a GPU's work.");
  m.def("skip_emulation", &skip_emulation, nb::arg("on"),
        "Leaves that work out on this thread, to measure host time. Results are then garbage.");
}

}  // namespace meshfuse::python
