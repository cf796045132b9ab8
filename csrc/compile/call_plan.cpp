#include "compile/call_plan.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ir/factored_call.h"
#include "support/arena.h"
#include "support/check.h"
#include "support/integers.h"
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

/// Where a buffer lies in the block of the first buffer of its bucket.
struct PlaceInBucket {
  dataflow::BufferId buffer, first;
  int64_t offset;
};

/// Makes one block of the sources of each bucket, and one of its targets. The two have the same gaps.
std::vector<PlaceInBucket> merge_buckets(const Plan& plan, std::vector<ArenaBlock>& blocks) {
  std::vector<PlaceInBucket> places;
  const auto append_to = [&](dataflow::BufferId first, dataflow::BufferId buffer) {
    ArenaBlock& bucket = blocks[first];
    const ArenaBlock block = std::exchange(blocks[buffer], {});
    places.push_back({buffer, first, rounded_up(bucket.bytes, kBufferAlignment)});
    bucket = {places.back().offset + block.bytes, kBufferAlignment,
              std::min(bucket.first_use, block.first_use), std::max(bucket.last_use, block.last_use)};
  };
  for (const host::Step& step : plan.steps) {
    const auto* collective = step.as<host::Collective>();
    if (collective == nullptr) continue;
    const host::Collective::Part* first = nullptr;
    for (const host::Collective::Part& part : collective->parts) {
      if (!part.continues_bucket) first = &part;
      if (first == &part || !part.read || !part.write) continue;
      append_to(step.reads[first->read.value()].buffer, step.reads[*part.read].buffer);
      append_to(step.writes[first->write.value()].buffer, step.writes[*part.write].buffer);
    }
  }
  return places;
}

void lay_out_buffers(const Program& program, const Values& values, CallPlan& call) {
  const std::vector<dataflow::PlanBuffer>& planned = call.plan().buffers();
  std::vector<ArenaBlock> blocks(planned.size());
  call.buffers.resize(planned.size());
  for (size_t id = 0; id < planned.size(); ++id) {
    const auto& [tensor_bytes, workspace_bytes] = call.reusable->buffers[id];
    CallPlan::Buffer& buffer = call.buffers[id];
    buffer.tensor_bytes = values(tensor_bytes);
    if (planned[id].role != dataflow::PlanBuffer::Role::Workspace) {
      const bool is_output = planned[id].role == dataflow::PlanBuffer::Role::Output;
      buffer.argument = planned[id].position + (is_output ? static_cast<int>(program.inputs().size()) : 0);
      buffer.span = call.argument_spans[buffer.argument];
    } else if (planned[id].last_use >= 0) {
      buffer.span = {0, values(workspace_bytes)};
      blocks[id] = {buffer.span.end, kBufferAlignment, planned[id].first_use, planned[id].last_use};
    }
  }
  const std::vector<PlaceInBucket> in_buckets = merge_buckets(call.plan(), blocks);
  const ArenaLayout arena = pack_by_liveness(blocks);
  for (size_t id = 0; id < planned.size(); ++id) call.buffers[id].workspace_offset = arena.offsets[id];
  for (const auto& [buffer, first, offset] : in_buckets) {
    call.buffers[buffer].workspace_offset = arena.offsets[first] + offset;
    call.buffers[buffer].first_of_bucket = first;
  }
  call.workspace_bytes = arena.bytes;
}

LaunchValues evaluate_kernel(const codegen::GeneratedKernel& kernel, const Values& values, CallPlan& call) {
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
      case Peers: break;
      case ErrorFlag: call.flag_arguments.push_back(index); break;
    }
  }
  return {{values(kernel.grid[0]), values(kernel.grid[1]), values(kernel.grid[2])}, first};
}

Gemm evaluate_product(const ir::Graph& graph, ir::TensorId id, const host::MatrixProduct& product,
                      const Values& values) {
  const auto matrix = [&](const host::MatrixStrides& strides) {
    return GemmMatrix{nullptr, values(strides.row), values(strides.column), values(strides.batch)};
  };
  const std::vector<ir::TensorId>& operands = graph[id].operands;
  std::optional<Fp8Terms> fp8;
  if (graph[id].as<ir::ScaledMatmul>() != nullptr) {
    using enum Fp8Terms::Scales;
    fp8 = {.b_type = graph[operands[1]].dtype,
           .scales = operands.size() == 2             ? None
                     : graph[operands[2]].rank() == 0 ? OfMatrices
                                                      : OfRowsAndColumns};
  }
  return {.operand_type = graph[operands[0]].dtype,
          .result_type = graph[id].dtype,
          .batches = values(product.batches),
          .m = values(product.m),
          .n = values(product.n),
          .k = values(product.k),
          .a = matrix(product.a),
          .b = matrix(product.b),
          .result = matrix(product.result),
          .fp8 = fp8};
}

std::vector<StridedTensor> evaluate_pieces(const ir::Graph& graph, ir::TensorId id,
                                           const host::StridedCall& strided, const Values& values) {
  std::vector<ir::TensorId> arguments = graph[id].operands;
  std::ranges::copy(ir::fellow_results(graph, id), std::back_inserter(arguments));
  std::vector<StridedTensor> tensors;
  for (const host::StridedCall::Piece& piece : strided.pieces) {
    tensors.push_back({.dtype = graph[arguments[tensors.size()]].dtype,
                       .extents = values(piece.extents),
                       .strides = values(piece.strides),
                       .starts = values(piece.starts),
                       .whole_extents = values(piece.whole_extents)});
  }
  return tensors;
}

std::vector<TransferValues> evaluate_transfers(const CallPlan& call, const host::Step& step,
                                               const Bindings& sizes, int rank,
                                               const sharding::NodeOfRank& node_of) {
  const std::vector<host::Collective::Part>& parts = step.as<host::Collective>()->parts;
  const auto target_offset = [&](size_t part) {
    return call.buffers[step.writes[parts[part].write.value()].buffer].workspace_offset;
  };
  std::vector<TransferValues> transfers;
  size_t first = 0;  // of the bucket
  for (size_t i = 0; i < parts.size(); ++i) {
    const host::Collective::Part& part = parts[i];
    transfers.push_back({sharding::plan_transfer(call.plan().graph, part.tensor, part.source, part.target,
                                                 sizes, rank, node_of)});
    if (!part.continues_bucket) first = i;
    const auto& collective = transfers[i].collective;
    if (!collective || collective->count == 0) continue;
    const int64_t before =
        first == i ? 0 : (target_offset(i) - target_offset(first)) / size_of(collective->dtype);
    transfers[first].library_count = before + collective->count;
  }
  return transfers;
}

CopyValues evaluate_copy(const host::Step& step, const host::Copy& copy, const Values& values) {
  CopyValues evaluated{step.reads.empty() ? 0 : values(step.reads[0].bytes), values(step.writes[0].bytes)};
  if (const auto& crossing = copy.crossing)
    evaluated.rounds = divided_up(values(crossing->longest_bytes), crossing->round_bytes);
  return evaluated;
}

/// Returns its position.
template <typename T>
int append(std::vector<T>& table, T values) {
  table.push_back(std::move(values));
  return static_cast<int>(table.size()) - 1;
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
  const Bindings sizes = program.bindings(signature.values);
  const auto evaluate_work = [&](const host::Step& step) {
    return std::visit(
        Overloaded{
            [&](const host::Launch& launch) {
              return append(call.launches, evaluate_kernel(launch.kernel, values, call));
            },
            [&](const host::LibraryCall& library) {
              return std::visit(
                  Overloaded{[&](const host::MatrixProduct& product) {
                               return append(call.products,
                                             evaluate_product(graph, library.tensor, product, values));
                             },
                             [&](const host::StridedCall& strided) {
                               return append(call.strided_calls,
                                             evaluate_pieces(graph, library.tensor, strided, values));
                             }},
                  library.function);
            },
            [&](const host::Copy& copy) { return append(call.copies, evaluate_copy(step, copy, values)); },
            [&](const host::Collective&) {
              return append(call.communications, evaluate_transfers(call, step, sizes, rank, node_of));
            }},
        step.work);
  };
  for (const host::Step& step : call.plan().steps) {
    call.slots.push_back({evaluate_work(step), static_cast<int>(call.region_offsets.size())});
    if (step.as<host::Launch>() != nullptr) continue;
    for (const host::Region& region : step.regions()) call.region_offsets.push_back(values(region.offset));
  }
  return call;
}

}  // namespace meshfuse::compile
