#include "command.h"

#include <fmt/core.h>

#include <csignal>
#include <cstdio>
#include <new>
#include <system_error>

#include "actions.h"
#include "console.h"
#include "meshfuse/error.h"
#include "meshfuse/program_text.h"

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
  flush_standard_output();
}

int complain(std::string_view message) {
  std::fflush(stdout);
  const bool has_place = message.find(": error: ") != std::string_view::npos;
  print_message(stderr, fmt::format("{}{}", has_place ? "" : "meshfuse: error: ", message));
  return 1;
}

}  // namespace

int run_command(int argc, const char* const* argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that passing `ulimit -f` is a failed write, as a full disk is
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
  } catch (const std::system_error& error) {
    return complain(error.code() == std::errc::resource_unavailable_try_again
                        ? "cannot start another thread; raise `ulimit -u` and `ulimit -v`, or use fewer ranks"
                        : error.what());
  } catch (const std::exception& error) {
    return complain(error.what());
  }
}

}  // namespace meshfuse::command
