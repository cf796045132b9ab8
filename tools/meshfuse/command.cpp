#include "command.h"

#include <cstdio>
#include <new>

#include "actions.h"
#include "meshfuse/program_text.h"
#include "refuse.h"

namespace meshfuse::command {
namespace {

void perform(const Options& options) {
  const Fusion fusion = read_program_file(options.file, options.settings);
  switch (options.action) {
    case Action::Run: run(fusion, options); break;
    case Action::Plan: plan(fusion, options); break;
    case Action::Emit: emit(fusion, options); break;
    case Action::Bench: bench(fusion, options); break;
  }
  if (std::fflush(stdout) != 0) refuse_file("write", "standard output");
}

int complain(std::string_view message) {
  std::fflush(stdout);
  const bool has_place = message.find(": error: ") != std::string_view::npos;
  fmt::print(stderr, "{}{}\n", has_place ? "" : "meshfuse: error: ", message);
  return 1;
}

}  // namespace

int run_command(int argc, const char* const* argv) {
  try {
    const auto parsed = parse_options(argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    perform(std::get<Options>(parsed));
    return 0;
  } catch (const InternalError& error) {
    return complain(
        fmt::format("{}\nThis is a bug in meshfuse. Please report it with the program file.", error.what()));
  } catch (const std::bad_alloc&) {
    return complain(
        "out of host memory; try smaller sizes with --set, or `meshfuse plan`, which needs no data");
  } catch (const std::exception& error) {
    return complain(error.what());
  }
}

}  // namespace meshfuse::command
