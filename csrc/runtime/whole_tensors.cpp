#include "runtime/whole_tensors.h"

#include <fmt/format.h>

#include "compile/declared_layout.h"
#include "compile/memory_view.h"
#include "support/check.h"

namespace meshfuse {
namespace {

HostTensor download_own_piece(const RankRuntime& runtime, const DeviceTensors& outputs,
                              const compile::Argument& output, const Piece& piece, Stream stream) {
  const auto found = outputs.find(output.name);
  if (found == outputs.end())
    fail("{} is missing; rank {} holds a piece of it", output.label(), runtime.rank());
  if (found->second.dtype != piece.dtype || found->second.shape != piece.stored_shape) {
    fail("{} is {} [{}], but at these sizes rank {} holds {} [{}]", output.label(),
         name_of(found->second.dtype), fmt::join(found->second.shape, ", "), runtime.rank(),
         name_of(piece.dtype), fmt::join(piece.stored_shape, ", "));
  }
  return from_allocation(download(runtime.device(), found->second, stream), piece);
}

/// Fills in, on rank 0, the other ranks' values. They cross as device memory, which any communicator moves.
void send_pieces_to_first_rank(const RankRuntime& runtime, std::span<HostTensor> values,
                               const std::string& what, Stream stream) {
  const int rank = runtime.rank();
  std::vector<DeviceTensor> staged;
  std::vector<Message> messages;
  for (int peer = 1; peer < std::ssize(values); ++peer) {
    if ((rank != 0 && rank != peer) || values[peer].bytes.empty()) continue;
    staged.push_back(upload(runtime.device(), values[peer]));
    messages.push_back({rank == 0 ? peer : 0, staged.back().data, values[peer].bytes.size()});
  }
  const std::span<const Message> all = messages, none;
  runtime.communicator()->exchange(rank == 0 ? none : all, rank == 0 ? all : none, {what, stream});
  runtime.communicator()->synchronize(stream);
  for (size_t i = 0; rank == 0 && i < messages.size(); ++i) {
    values[messages[i].peer] = download(runtime.device(), staged[i], stream);
  }
}

}  // namespace

DeviceTensors scatter_inputs(const RankRuntime& runtime, const HostTensors& inputs, const SizeValues& sizes) {
  const compile::Program& program = runtime.program();
  const ir::Graph& graph = program.graph();
  check_inputs(program.fusion(), inputs, {.sizes = sizes});
  const Bindings bound = program.bindings(program.sizes_from(sizes));
  DeviceTensors pieces;
  for (int i = 0; i < std::ssize(graph.inputs); ++i) {
    const auto view = compile::declared_view(graph, i, runtime.rank(), bound);
    if (!view) continue;
    const ir::InputDeclaration& input = graph.inputs[i];
    const Piece held = compile::piece_of(graph[input.tensor], input.steps, runtime.rank(), bound);
    const HostTensor piece = to_allocation(cut_piece(inputs.at(input.name), held), held);
    const DeviceTensor uploaded = upload(runtime.device(), piece, view->strides, view->offset);
    if (compile::MemoryView{view->shape, view->strides}.overlaps_itself() &&
        download(runtime.device(), uploaded).bytes != piece.bytes) {
      fail("{}", ir::located(graph[input.tensor].origin,
                             fmt::format("strides [{}] give elements of input '{}' one address, and their "
                                         "values differ",
                                         fmt::join(view->strides, ", "), input.name)));
    }
    pieces.emplace(input.name, uploaded);
  }
  return pieces;
}

Executor::Gathered gather_outputs(const RankRuntime& runtime, const DeviceTensors& outputs,
                                  const SizeValues& sizes, Stream stream) {
  runtime.synchronize(stream);
  const int rank = runtime.rank(), world = runtime.world_size();
  Executor::Gathered gathered;
  if (rank == 0) gathered.pieces.resize(world);
  for (const compile::Argument& output : runtime.program().outputs()) {
    std::vector<Piece> pieces(world);
    std::vector<HostTensor> values(world);
    for (int peer = 0; peer < world; ++peer) {
      if (rank != 0 && rank != peer) continue;
      pieces[peer] = runtime.planner().output_piece(output.name, peer, sizes);
      if (!pieces[peer].held) continue;
      values[peer] = peer == rank ? download_own_piece(runtime, outputs, output, pieces[peer], stream)
                                  : HostTensor::zeros(output.dtype, pieces[peer].shape);
    }
    if (world > 1) send_pieces_to_first_rank(runtime, values, "the gathering of " + output.label(), stream);
    if (rank != 0) continue;
    gathered.whole.emplace(output.name, join_pieces(pieces, values));
    for (int peer = 0; peer < world; ++peer) {
      if (pieces[peer].held) gathered.pieces[peer].emplace(output.name, std::move(values[peer]));
    }
  }
  return gathered;
}

}  // namespace meshfuse
