#include "harness/run_program.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "harness/addends.h"
#include "harness/scribbled_blocks.h"
#include "meshfuse/program_text.h"

namespace meshfuse::harness {
namespace {

/// The whole outputs come from one replica of each element, so the other replicas are compared with it.
void compare_replicas(const Planner& planner, const Executor::Gathered& gathered, const SizeValues& sizes,
                      std::vector<std::string>& mismatches) {
  for (int rank = 0; rank < std::ssize(gathered.pieces); ++rank) {
    for (const auto& [name, values] : gathered.pieces[rank]) {
      const Piece piece = planner.output_piece(name, rank, sizes);
      if (piece.placement.partial.empty() &&
          values.bytes != cut_piece(gathered.whole.at(name), piece).bytes) {
        mismatches.push_back(name + ": rank " + std::to_string(rank) + " differs from another replica");
      }
    }
  }
}

/// Where a kernel gathers or scatters, its traffic depends on the data.
void compare_traffic(const PlanDescription& plan, std::vector<std::string>& mismatches) {
  const auto follows_indices = [&](int id) {
    return plan.tensors[id].op == "gather" || plan.tensors[id].op.starts_with("index_");
  };
  for (const StepDescription& step : plan.steps) {
    if (!step.coalescing || std::ranges::any_of(step.computes, follows_indices)) continue;
    std::int64_t counted = 0;
    for (const TensorUse& use : step.tensors) counted += use.counted_bytes.value();
    if (std::abs(step.bytes_moved - counted) <= counted / 10 + 256) continue;
    mismatches.push_back(step.label + " predicts " + std::to_string(step.bytes_moved) + " bytes, and moves " +
                         std::to_string(counted));
  }
}

void compare_outputs(const Fusion& reference, const HostTensors& inputs, const HostTensors& outputs,
                     const SizeValues& sizes, std::vector<std::string>& mismatches) {
  for (const Comparison& comparison : compare_with_reference(reference, inputs, outputs, {.sizes = sizes})) {
    if (comparison.mismatches == 0) continue;
    mismatches.push_back(comparison.name + comparison.first_mismatch + " (" +
                         std::to_string(comparison.mismatches) + " wrong)");
  }
}

void make_earlier_calls(const Executor& executor, const Fusion& reference, const RunSettings& settings) {
  if (const auto& earlier = settings.earlier_sizes) {
    const HostTensors data = random_inputs(reference, settings.seed, {.sizes = *earlier});
    executor.bind(executor.scatter(data, *earlier), {}, {.sizes = *earlier});
  }
  for (auto [earlier, data] : settings.earlier_runs) {
    data.merge(random_inputs(reference, settings.seed + 1, {.sizes = earlier}));
    executor.run(executor.scatter(data, earlier), {.sizes = earlier});
  }
}

}  // namespace

int ProgramRun::count(std::string_view kind, int rank) const {
  return static_cast<int>(std::ranges::count(ranks.at(rank).steps, kind, &StepDescription::kind));
}

int ProgramRun::kernels_before_batching() const {
  int kernels = 0;
  for (const StepDescription& step : ranks.at(0).steps) kernels += step.kernels;
  return kernels;
}

int ProgramRun::width(std::string_view tensor, int rank) const {
  int narrowest = 0;
  for (const StepDescription& step : ranks.at(rank).steps) {
    for (const TensorUse& use : step.tensors) {
      if (use.name != tensor || use.accesses.empty()) continue;
      narrowest = narrowest == 0 ? use.vector_width : std::min(narrowest, use.vector_width);
    }
  }
  return narrowest;
}

std::vector<StepDescription> ProgramRun::counted_steps() const {
  return rerun_on_emulator ? rerun_on_emulator().ranks.at(0).steps : ranks.at(0).steps;
}

std::int64_t ProgramRun::counted_bytes(std::string_view tensor) const {
  if (rerun_on_emulator) return rerun_on_emulator().counted_bytes(tensor);
  std::int64_t bytes = 0;
  for (const PlanDescription& rank : ranks) {
    for (const StepDescription& step : rank.steps) {
      for (const TensorUse& use : step.tensors)
        bytes += use.name == tensor ? use.counted_bytes.value_or(0) : 0;
    }
  }
  if (bytes == 0) throw std::logic_error("no byte of " + std::string(tensor) + " was counted");
  return bytes;
}

std::int64_t ProgramRun::bytes_received(int rank) const {
  std::int64_t bytes = 0;
  for (const StepDescription& step : ranks.at(rank).steps) bytes += step.bytes_received.value_or(0);
  return bytes;
}

Device test_device(const std::string& arch) {
  const char* kind = std::getenv("MESHFUSE_TEST_DEVICE");
  const bool on_gpu = arch.empty() && kind != nullptr && std::string_view(kind) == "cuda";
  return Device::open({.kind = on_gpu ? DeviceKind::Cuda : DeviceKind::Emulator, .arch = arch});
}

ProgramRun run_fusion(const Fusion& fusion, const RunSettings& settings) {
  const Fusion& reference = settings.reference ? *settings.reference : fusion;
  HostTensors inputs = settings.inputs;
  SizeValues sizes = settings.sizes;
  sizes.merge(fusion.default_sizes());
  inputs.merge(random_inputs(reference, settings.seed, {.sizes = sizes}));
  ProgramRun run{.ranks = std::vector<PlanDescription>(fusion.world_size())};
  const auto run_rank = [&](const Communicator& communicator) {
    const Executor executor(fusion, communicator,
                            {.strict_communication = settings.strict_communication,
                             .links = settings.links,
                             .overlap_budget = settings.overlap_budget,
                             .peer_memory = settings.peer_memory,
                             .memory_budget = settings.memory_budget});
    make_earlier_calls(executor, reference, settings);
    const DeviceTensors pieces = settings.has_real_addends ? scatter_with_addends(executor, inputs, sizes)
                                                           : executor.scatter(inputs, sizes);
    const auto check = [&](const DeviceTensors& outputs) {
      if (const auto why = executor.peer_memory_fallback()) throw std::logic_error("no peer memory: " + *why);
      Executor::Gathered gathered = executor.gather(outputs, sizes);
      if (communicator.rank() != 0) return;
      compare_replicas(executor.planner(), gathered, sizes, run.mismatches);
      run.outputs = std::move(gathered.whole);
      compare_outputs(reference, inputs, run.outputs, sizes, run.mismatches);
    };
    BoundCall call = executor.bind(pieces, {}, {.sizes = sizes});
    if (settings.call == CallKind::OnDemand) {
      run.ranks[communicator.rank()] = call.describe();
      ScribbledBlocks blocks(executor, OnDemandCall(executor, pieces, {}, {.sizes = sizes}));
      return check(blocks.run_on(pieces));
    }
    if (settings.call == CallKind::Tuned) call.tune(1, [&](const TuningTrial&) { check(call.outputs()); });
    run.ranks[communicator.rank()] = call.profile();
    check(call.outputs());
  };
  const Device device = test_device(settings.arch);
  run_in_process(fusion.world_size(), run_rank, {.device = device});
  if (device.kind() == DeviceKind::Cuda) {
    RunSettings emulated = settings;
    emulated.arch = device.arch();
    run.rerun_on_emulator = [fusion, emulated] { return run_fusion(fusion, emulated); };
  }
  for (const PlanDescription& plan : run.ranks) compare_traffic(plan, run.mismatches);
  return run;
}

std::vector<std::string> run_passes(const Fusion& whole, const ForwardAndBackward& passes,
                                    RunSettings settings) {
  HostTensors inputs = settings.inputs;
  inputs.merge(random_inputs(whole, settings.seed, {.sizes = settings.sizes}));
  HostTensors given = inputs, results;
  std::vector<std::string> mismatches;
  for (const Fusion* pass : {&passes.forward, &passes.backward}) {
    settings.inputs.clear();
    for (const InputDescription& input : pass->inputs()) settings.inputs[input.name] = given.at(input.name);
    const ProgramRun run = run_fusion(*pass, settings);
    mismatches.insert(mismatches.end(), run.mismatches.begin(), run.mismatches.end());
    for (const OutputDescription& output : pass->outputs())
      given[output.name] = given[output.into.value_or(output.name)] = results[output.name] =
          run.outputs.at(output.name);
  }
  HostTensors outputs;
  for (const OutputDescription& output : whole.outputs()) outputs[output.name] = results.at(output.name);
  compare_outputs(whole, inputs, outputs, settings.sizes, mismatches);
  return mismatches;
}

ProgramRun run_and_check(std::string_view program, const RunSettings& settings) {
  ProgramRun run = run_fusion(read_program(program, {.defaults = settings.set}), settings);
  for (const std::string& mismatch : run.mismatches) ADD_FAILURE() << mismatch << ", in:\n" << program;
  return run;
}

std::string refusal_of(std::string_view program, const RunSettings& settings) {
  try {
    run_fusion(read_program(program, {.defaults = settings.set}), settings);
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

}  // namespace meshfuse::harness
