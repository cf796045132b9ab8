#include <array>
#include <cstdio>

#include "actions.h"
#include "console.h"
#include "inputs.h"
#include "launch.h"
#include "output_files.h"
#include "refuse.h"
#include "safetensors.h"

namespace meshfuse::command {
namespace {

/// What rank 0 is left with.
struct RunResults {
  Executor::Gathered outputs;
  std::string report;
};

/// Keeps out of a file that goes to standard output.
void print_summary(const Options& options, std::string text) {
  const bool taken = is_standard_output(options.outputs) || is_standard_output(options.report);
  print_message(taken ? stderr : stdout, std::move(text));
}

std::optional<RunResults> run_rank(const Fusion& fusion, const HostTensors& inputs, const Options& options,
                                   const Communicator& communicator) {
  const SizeValues sizes = fusion.default_sizes();
  const Executor executor(fusion, communicator, options.for_executor());
  const DeviceTensors pieces = executor.scatter(inputs, sizes);
  BoundCall call = executor.bind(pieces, {}, {.sizes = sizes});
  const PlanDescription plan = call.profile();
  RunResults results{executor.gather(call.outputs(), sizes)};
  const std::string own_report = options.report.empty() ? "" : to_json({&plan, 1});
  const std::vector<std::string> reports = communicator.all_gather_host(own_report, "the report");
  if (communicator.rank() != 0) return std::nullopt;

  if (!options.report.empty()) results.report = merge_json_reports(reports);
  print_summary(options, fmt::format("device: {}\n{}", describe_ranks(communicator), to_text(plan)));
  return results;
}

std::string describe(const Comparison& output) {
  if (output.mismatches > 0) {
    return fmt::format("{} differs from the reference in {} of {} elements; {}{}", output.name,
                       output.mismatches, output.elements, output.name, output.first_mismatch);
  }
  if (output.largest_error == 0)
    return fmt::format("{} matches the reference exactly ({} elements)", output.name, output.elements);
  return fmt::format("{} matches the reference ({} elements, largest error {:.3g})", output.name,
                     output.elements, output.largest_error);
}

/// How many outputs differ.
int print_check(const std::vector<Comparison>& comparisons, const Options& options) {
  int wrong = 0;
  for (const Comparison& output : comparisons) {
    print_summary(options, "check: " + describe(output));
    if (output.mismatches > 0) ++wrong;
  }
  return wrong;
}

void add_pieces(Executor::Gathered& outputs) {
  for (size_t rank = 0; rank < outputs.pieces.size(); ++rank) {
    for (auto& [name, piece] : outputs.pieces[rank]) {
      const std::string key = fmt::format("{}@{}", name, rank);
      if (!outputs.whole.emplace(key, std::move(piece)).second)
        refuse("--shards needs the name {}, which an output has", key);
    }
  }
}

void save(RunResults& results, const Options& options) {
  std::vector<OutputFile> files;
  std::string header;
  if (!options.outputs.empty()) {
    if (options.shards) add_pieces(results.outputs);
    files.push_back({options.outputs, safetensors_parts(results.outputs.whole, header)});
  }
  if (!options.report.empty()) files.push_back({options.report, {results.report}});
  flush_standard_output();
  write_output_files(files);
}

}  // namespace

void run(const Fusion& fusion, const Options& options) {
  const HostTensors inputs = load_inputs(fusion, options);
  std::optional<RunResults> results;
  on_each_rank(fusion.world_size(), options, [&](const Communicator& communicator) {
    if (communicator.rank() == 0) {
      check_output_path(options.outputs, std::array{options.file, options.links_file, options.inputs});
      check_output_path(options.report,
                        std::array{options.file, options.links_file, options.inputs, options.outputs});
    }
    if (auto own = run_rank(fusion, inputs, options, communicator)) results = std::move(own);
  });
  if (!results) return;

  const int wrong = options.check
                        ? print_check(compare_with_reference(fusion, inputs, results->outputs.whole), options)
                        : 0;
  save(*results, options);  // wrong results too, to look into
  if (wrong > 0) refuse("the check failed for {} of {} outputs", wrong, fusion.outputs().size());
}

}  // namespace meshfuse::command
