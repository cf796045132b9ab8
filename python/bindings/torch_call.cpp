#include "torch_call.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "exchange.h"
#include "external_op.h"

namespace meshfuse::python {
namespace {

/// The function from tensors to new tensors that `meshfuse.torch.external.pytorch_op` leaves on an op's
/// `run`; None for other ops.
nb::object function_of_tensors(const ExternalOpDefinition& op) {
  return nb::getattr(python_function_of(op), "returning_new_tensors", nb::none());
}

/// The inputs by name, and the outputs whose layouts are asked for.
std::pair<DeviceTensors, DeviceTensors> name_tensors(const Executor& executor,
                                                     std::span<const std::optional<DLTensor>> views,
                                                     const TorchCall::Request& request) {
  const std::vector<InputDescription> declared = executor.planner().fusion().inputs();
  if (views.size() != declared.size())
    throw Error(fmt::format("the program has {} inputs, but was given {}", declared.size(), views.size()));
  DeviceTensors inputs, outputs;
  for (size_t i = 0; i < views.size(); ++i) {
    const std::optional<DLTensor>& view = views[i];
    if (!view) continue;
    const std::optional<DType> dtype = from_dlpack(view->dtype);
    if (!dtype) throw Error(fmt::format("'{}' has a dtype that meshfuse lacks", declared[i].name));
    inputs[declared[i].name] = {view->data,
                                *dtype,
                                {view->shape, view->shape + view->ndim},
                                {view->strides, view->strides + view->ndim},
                                view->device};
  }
  for (const OutputDescription& output : executor.planner().fusion().outputs()) {
    const auto given = request.outputs.find(output.name);
    if (given == request.outputs.end()) continue;
    const auto& [shape, strides] = given->second;
    if (shape.size() != strides.size())
      throw Error(
          fmt::format("output '{}' needs a stride for each of its {} dims", output.name, shape.size()));
    outputs[output.name] = {nullptr, output.dtype, shape, strides, to_dlpack(executor.device())};
  }
  return {std::move(inputs), std::move(outputs)};
}

OnDemandCall bind_on_demand(const Executor& executor, std::span<const std::optional<DLTensor>> views,
                            const TorchCall::Request& request, Stream stream) {
  const auto [inputs, outputs] = name_tensors(executor, views, request);
  const auto delegates = [](const ExternalOpDefinition& op) {
    const nb::gil_scoped_acquire gil;
    return !function_of_tensors(op).is_none();
  };
  const nb::gil_scoped_release release;
  return {executor, inputs, outputs, {.sizes = request.sizes, .stream = stream}, delegates};
}

bool lies_as(const DLTensor& tensor, const BlockView& view) {
  if (!std::ranges::equal(std::span(tensor.shape, tensor.ndim), view.shape)) return false;
  for (size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] > 1 && tensor.strides[d] != view.strides[d]) return false;
  }
  return true;
}

bool overlap(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(a), second = reinterpret_cast<std::uintptr_t>(b);
  return first < second + b_bytes && second < first + a_bytes;
}

}  // namespace

TorchCall::TorchCall(const TorchApi& torch, Executor executor,
                     std::span<const std::optional<DLTensor>> inputs, const Request& request)
    : torch_(torch),
      executor_(std::move(executor)),
      call_(bind_on_demand(executor_, inputs, request, torch.current_stream())),
      read_only_(request.read_only.begin(), request.read_only.end()),
      tensors_(call_.blocks().size()),
      addresses_(call_.blocks().size()) {
  released_.reserve(tensors_.size());
  lay_out_blocks();
  prepare_steps();
  for (const std::string& name : request.scalars) scalars_.emplace_back(name, std::nullopt);
}

void TorchCall::plan(const Executor& executor, std::span<const std::optional<DLTensor>> inputs,
                     const Request& request) {
  const auto [named_inputs, outputs] = name_tensors(executor, inputs, request);
  const nb::gil_scoped_release release;
  executor.layout(named_inputs, outputs, {.sizes = request.sizes});
}

void TorchCall::lay_out_blocks() {
  const std::vector<InputDescription> inputs = executor_.planner().fusion().inputs();
  const std::vector<OutputDescription> outputs = executor_.planner().fusion().outputs();
  const DeviceTensors held = call_.outputs();
  for (const Block& block : call_.blocks()) {
    nb::tuple& layout = layouts_.emplace_back();
    if (block.role == Block::Role::Temporary) {
      const std::array<std::int64_t, 1> length{static_cast<std::int64_t>(block.bytes) / size_of(block.dtype)};
      layout = torch_.layout(block.dtype, length, std::array<std::int64_t, 1>{1});
    } else if (block.role == Block::Role::Output) {
      const OutputDescription& output = outputs[block.position];
      std::optional<int>& place = output_blocks_.emplace_back();
      const auto piece = held.find(output.name);
      if (piece == held.end()) continue;
      layout = torch_.layout(block.dtype, piece->second.shape, strides_of(piece->second));
      place = output.into ? std::ranges::find(inputs, *output.into, &InputDescription::name) - inputs.begin()
                          : std::ssize(inputs) + block.position;
      if (output.into) overwritten_.insert(*place);
    }
  }
}

void TorchCall::prepare_steps() {
  const auto prepare = [&](const BlockView& view) {
    return View{torch_.layout(call_.blocks()[view.block].dtype, view.shape, view.strides),
                nb::int_(view.offset)};
  };
  for (const DelegatedStep& delegated : call_.delegated_steps()) {
    Step& step = steps_.emplace_back(Step{function_of_tensors(*delegated.op)});
    for (const std::optional<BlockView>& operand : delegated.operands)
      step.operands.push_back(operand ? prepare(*operand) : View{});
    std::ranges::transform(delegated.results, std::back_inserter(step.results), prepare);
  }
}

bool TorchCall::may_write_over_another(std::span<const std::optional<DLTensor>> inputs) const {
  if (overwritten_.empty()) return false;
  std::vector<std::pair<std::uintptr_t, int>> starts;
  starts.reserve(inputs.size());
  for (int i = 0; const std::optional<DLTensor>& input : inputs) {
    if (input && input->data != nullptr)
      starts.emplace_back(reinterpret_cast<std::uintptr_t>(input->data), i);
    ++i;
  }
  std::ranges::sort(starts);
  std::uintptr_t end_of_any = 0, end_of_written = 0;
  for (const auto& [start, input] : starts) {
    const bool is_written = overwritten_.contains(input);
    if (start < (is_written ? end_of_any : end_of_written)) return true;
    const std::uintptr_t end = start + call_.blocks()[input].bytes;
    end_of_any = std::max(end_of_any, end);
    if (is_written) end_of_written = end;
  }
  return false;
}

void TorchCall::set_scalars(std::span<const Number> scalars) {
  if (scalars.size() != scalars_.size())
    throw Error(fmt::format("the call takes {} scalars, but was given {}", scalars_.size(), scalars.size()));
  for (size_t i = 0; i < scalars.size(); ++i) {
    auto& [name, last] = scalars_[i];
    if (last == scalars[i] && scalars[i] != Number(0.0)) continue;  // -0.0 equals 0.0, and is not the same
    call_.set_scalar(name, scalars[i]);
    last = scalars[i];
  }
}

nb::list TorchCall::run(nb::list& tensors, std::span<const std::optional<DLTensor>> inputs,
                        std::span<const Number> scalars) {
  set_scalars(scalars);
  const auto end_run = [](TorchCall* call) {
    for (nb::object& tensor : call->tensors_) tensor.reset();
    call->released_.clear();
    call->is_running_ = false;
  };
  is_running_ = true;
  const std::unique_ptr<TorchCall, decltype(end_run)> running(this, end_run);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<DLTensor>& input = inputs[i];
    tensors_[i] = tensors[i];
    addresses_[i] = input ? input->data : nullptr;
  }
  tensors.clear();

  const TorchApi::DeviceScope device(torch_);
  Stream stream = torch_.current_stream();
  {
    const nb::gil_scoped_release release;
    call_.run(std::span(addresses_).first(inputs.size()), *this, stream);
    // The emulator has run already, so it costs nothing to raise a bad index now, as PyTorch would.
    if (executor_.device().kind() == DeviceKind::Emulator) executor_.synchronize();
  }
  return take_outputs();
}

nb::list TorchCall::take_outputs() {
  nb::list outputs;
  for (const std::optional<int>& block : output_blocks_)
    outputs.append(block ? tensors_[*block] : nb::none());
  return outputs;
}

void* TorchCall::acquire(int block) {
  const nb::gil_scoped_acquire gil;
  drop_released();
  tensors_[block] = torch_.allocate(layouts_[block]);
  void* address = torch_.address_of(tensors_[block]);
  addresses_[block] = address;
  return address;
}

void* TorchCall::acquire_in_place(int block, int dying) {
  const nb::gil_scoped_acquire gil;
  drop_released();
  // A CUDA graph would write over its input at each replay, whoever then holds it.
  const bool is_input = call_.blocks()[dying].role == Block::Role::Input;
  if ((is_input && (read_only_.contains(dying) || torch_.is_capturing())) ||
      !torch_.owns_its_memory_alone(tensors_[dying], call_.blocks()[dying].bytes))
    return acquire(block);
  tensors_[block] = torch_.view(tensors_[dying], layouts_[block], nb::int_(0));
  void* address = torch_.address_of(tensors_[block]);
  addresses_[block] = address;
  return address;
}

// To take the GIL costs as much as to free a tensor. No peak is higher if that waits for the next allocation.
void TorchCall::release(int block) noexcept { released_.push_back(block); }

void TorchCall::drop_released() {
  for (const int block : released_) tensors_[block].reset();
  released_.clear();
}

nb::tuple TorchCall::call_function(int position, std::span<const Number> numbers) const {
  const DelegatedStep& delegated = call_.delegated_steps()[position];
  const Step& step = steps_[position];
  nb::list operands;
  for (size_t i = 0, number = 0; i < step.operands.size(); ++i) {
    const std::optional<BlockView>& view = delegated.operands[i];
    operands.append(view
                        ? torch_.view(tensors_[view->block], step.operands[i].layout, step.operands[i].offset)
                        : nb::cast(numbers[number++]));
  }
  const nb::object returned = step.function(*operands);
  const bool is_several = nb::isinstance<nb::tuple>(returned) || nb::isinstance<nb::list>(returned);
  nb::tuple results = is_several ? nb::tuple(returned) : nb::make_tuple(returned);
  if (results.size() != step.results.size()) {
    throw Error(fmt::format("the function of {} must return {} tensors, and returned {}", delegated.op->name,
                            step.results.size(), results.size()));
  }
  return results;
}

void TorchCall::run_step(int position, std::span<const Number> numbers, std::span<void*> results) {
  const nb::gil_scoped_acquire gil;
  drop_released();
  const DelegatedStep& step = call_.delegated_steps()[position];
  try {
    const nb::tuple returned = call_function(position, numbers);
    for (size_t i = 0; i < results.size(); ++i) {
      const std::optional<void*> address = adoptable(returned[i], step, i, results.first(i));
      results[i] = address ? *address : copy_result(returned[i], position, i);
      if (!address) continue;
      const int block = step.results[i].block;
      addresses_[block] = *address;
      // An output gets its own shape, and must not be a view as far as autograd can tell.
      tensors_[block] = call_.blocks()[block].role == Block::Role::Output
                            ? torch_.view(returned[i], layouts_[block], nb::int_(0))
                            : nb::borrow(returned[i]);
    }
  } catch (const nb::python_error& error) {
    error.value().attr("add_note")("meshfuse ran this as " + step.label);
    throw;
  }
}

std::optional<void*> TorchCall::adoptable(nb::handle tensor, const DelegatedStep& step, size_t result,
                                          std::span<void* const> earlier_results) const {
  const std::span<const Block> blocks = call_.blocks();
  const Block& block = blocks[step.results[result].block];
  const std::optional<DLTensor> view = torch_.read(tensor);
  const DLDevice device = to_dlpack(executor_.device());
  if (!view || from_dlpack(view->dtype) != block.dtype || !lies_as(*view, step.results[result]) ||
      view->device.device_type != device.device_type || view->device.device_id != device.device_id ||
      reinterpret_cast<std::uintptr_t>(view->data) % kBlockAlignment != 0)
    return std::nullopt;
  for (const std::optional<BlockView>& operand : step.operands) {
    if (operand && overlap(view->data, block.bytes, addresses_[operand->block], blocks[operand->block].bytes))
      return std::nullopt;
  }
  for (size_t i = 0; i < earlier_results.size(); ++i) {
    if (overlap(view->data, block.bytes, earlier_results[i], blocks[step.results[i].block].bytes))
      return std::nullopt;
  }
  return view->data;
}

void* TorchCall::copy_result(nb::handle tensor, int position, size_t result) {
  const DelegatedStep& step = call_.delegated_steps()[position];
  const BlockView& wanted = step.results[result];
  // `copy_` would broadcast, and so hide a rule that does not fit the function.
  const auto shape = nb::cast<std::vector<std::int64_t>>(tensor.attr("shape"));
  if (shape != wanted.shape) {
    throw Error(fmt::format("result {} of the function of {} must have the shape [{}], and has [{}]", result,
                            step.op->name, fmt::join(wanted.shape, ", "), fmt::join(shape, ", ")));
  }
  void* address = acquire(wanted.block);
  const View& view = steps_[position].results[result];
  torch_.view(tensors_[wanted.block], view.layout, view.offset).attr("copy_")(tensor.attr("detach")());
  return address;
}

}  // namespace meshfuse::python
