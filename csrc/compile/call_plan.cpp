#include "compile/call_plan.h"

#include <bit>

#include "support/arena.h"
#include "support/check.h"
#include "support/overloaded.h"

namespace meshfuse::compile {
namespace {

using Values = ExpressionTable::Values;

void lay_out_arguments(const Program& program, const Values& values, CallPlan& call) {
  for (const Argument& input : program.inputs()) {
    const MemoryView view{call.signature.extents(input), call.signature.strides(input), input.element_bytes};
    call.argument_spans.push_back(call.signature.given(input) ? view.span() : ByteRange{});
  }
  for (size_t i = 0; i < program.outputs().size(); ++i) {
    auto& output = call.outputs.emplace_back();
    ByteRange& span = call.argument_spans.emplace_back();
    if (const auto& planned = call.reusable->outputs[i]) {
      output = {values(planned->extents), values(planned->strides)};
      span = MemoryView{output->shape, output->strides, program.outputs()[i].element_bytes}.span();
    }
  }
}

void lay_out_buffers(const Program& program, const Values& values, CallPlan& call) {
  const std::vector<dataflow::PlanBuffer>& planned = call.plan().buffers;
  std::vector<ArenaBlock> blocks(planned.size());
  call.buffers.resize(planned.size());
  for (size_t id = 0; id < planned.size(); ++id) {
    const auto& [tensor_bytes, first_use, last_use] = call.reusable->buffers[id];
    CallPlan::Buffer& buffer = call.buffers[id];
    buffer.tensor_bytes = values(tensor_bytes);
    if (planned[id].role != dataflow::PlanBuffer::Role::Workspace) {
      const bool is_output = planned[id].role == dataflow::PlanBuffer::Role::Output;
      buffer.argument = planned[id].position + (is_output ? static_cast<int>(program.inputs().size()) : 0);
      buffer.span = call.argument_spans[buffer.argument];
    } else if (last_use >= 0) {
      buffer.span = {0, values(planned[id].bytes)};
      blocks[id] = {buffer.span.end, kBufferAlignment, first_use, last_use};
    }
  }
  const ArenaLayout arena = pack_by_liveness(blocks);
  for (size_t id = 0; id < planned.size(); ++id) call.buffers[id].workspace_offset = arena.offsets[id];
  call.workspace_bytes = arena.bytes;
}

KernelCall evaluate_kernel(const codegen::GeneratedKernel& kernel, const Values& values, CallPlan& call) {
  const int first = static_cast<int>(call.kernel_arguments.size());
  for (const lower::KernelParameter& parameter : kernel.parameters) {
    const int index = static_cast<int>(call.kernel_arguments.size());
    std::uint64_t& bits = call.kernel_arguments.emplace_back();
    switch (parameter.kind) {
      using enum lower::KernelParameter::Kind;
      case Pointer: call.pointer_arguments.push_back({index, parameter.buffer}); break;
      case Index: bits = values(parameter.value); break;
      case Divisor:
        bits = std::bit_cast<std::uint64_t>(lower::MagicDivisor::of(values(parameter.value)));
        break;
      case Number:
        call.number_arguments.push_back(
            {index, call.reusable->numbers.slot_of(parameter.tensor), parameter.dtype});
        break;
      case ErrorFlag: call.flag_arguments.push_back(index); break;
    }
  }
  return {{values(kernel.grid[0]), values(kernel.grid[1]), values(kernel.grid[2])}, first};
}

BufferOffset evaluate_pointer(const host::BufferPointer& pointer, const Values& values) {
  return {pointer.buffer, values(pointer.byte_offset)};
}

std::optional<BufferOffset> evaluate_pointer(const std::optional<host::BufferPointer>& pointer,
                                             const Values& values) {
  return pointer ? std::optional(evaluate_pointer(*pointer, values)) : std::nullopt;
}

MatmulCall evaluate_matmul(const ir::Graph& graph, const host::MatmulStep& step, const Values& values) {
  const auto matrix = [&](const host::MatrixView& view) {
    return GemmMatrix{nullptr, values(view.row_stride), values(view.column_stride),
                      values(view.batch_stride)};
  };
  const ir::Tensor& result = graph[step.tensor];
  return {.gemm = {.operand_type = graph[result.operands[0]].dtype,
                   .result_type = result.dtype,
                   .batches = values(step.batches),
                   .m = values(step.m),
                   .n = values(step.n),
                   .k = values(step.k),
                   .a = matrix(step.a),
                   .b = matrix(step.b),
                   .result = matrix(step.result)},
          .a = evaluate_pointer(step.a.start, values),
          .b = evaluate_pointer(step.b.start, values),
          .result = evaluate_pointer(step.result.start, values),
          .bias = evaluate_pointer(step.bias, values)};
}

}  // namespace

CallPlan evaluate_plan(const Program& program, std::shared_ptr<const ReusablePlan> reusable,
                       const Signature& signature, const Values& values, int rank,
                       const sharding::NodeOfRank& node_of) {
  CallPlan call{.reusable = std::move(reusable), .signature = signature};
  lay_out_arguments(program, values, call);
  lay_out_buffers(program, values, call);
  call.number_slots = call.reusable->numbers.initial_slots(values);
  const ir::Graph& graph = call.plan().graph;
  for (const PlanStep& step : call.plan().steps) {
    std::visit(
        Overloaded{[&](const codegen::GeneratedKernel& kernel) {
                     call.steps.emplace_back(evaluate_kernel(kernel, values, call));
                   },
                   [&](const host::MatmulStep& matmul) {
                     call.steps.emplace_back(evaluate_matmul(graph, matmul, values));
                   },
                   [&](const host::CommunicationStep& c) {
                     call.steps.emplace_back(CommunicationCall{
                         sharding::plan_transfer(graph, c.tensor, c.source_allocation, c.target_allocation,
                                                 program.bindings(signature.values), rank, node_of),
                         evaluate_pointer(c.source, values), evaluate_pointer(c.target, values)});
                   }},
        step.work);
  }
  return call;
}

}  // namespace meshfuse::compile
