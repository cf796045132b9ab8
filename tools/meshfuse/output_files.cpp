#include "output_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <list>
#include <optional>

#include "refuse.h"

namespace meshfuse::command {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBytesBetweenSignalChecks = size_t{16} << 20;
constexpr int kMostLinks = 40;

volatile std::sig_atomic_t caught_signal = 0;

/// Holds back the signals that end a process, so that destructors can remove unfinished files first.
class DeferredSignals {
 public:
  DeferredSignals() {
    struct sigaction defer{};
    defer.sa_handler = [](int signal) { caught_signal = signal; };
    for (size_t i = 0; i < kSignals.size(); ++i) {
      sigaction(kSignals[i], nullptr, &previous_[i]);
      if (previous_[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &defer, nullptr);
    }
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;

  ~DeferredSignals() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_[i], nullptr);
    const int signal = caught_signal;
    caught_signal = 0;
    if (signal != 0) std::raise(signal);
  }

  static void refuse_if_caught() {
    if (caught_signal != 0) refuse("interrupted");
  }

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGQUIT};
  std::array<struct sigaction, kSignals.size()> previous_{};
};

/// The descriptor of standard output or error, if `path` is the file or pipe that it writes to.
std::optional<int> standard_descriptor(const std::string& path) {
  struct stat named{};
  if (stat(path.c_str(), &named) != 0 || S_ISCHR(named.st_mode)) return std::nullopt;
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat opened{};
    if (fstat(descriptor, &opened) == 0 && opened.st_dev == named.st_dev && opened.st_ino == named.st_ino)
      return descriptor;
  }
  return std::nullopt;
}

/// A pipe, a device, or a log that /dev/stdout leads to. It is written in place and never replaced.
bool is_stream(const std::string& path) {
  std::error_code ignored;
  return fs::is_other(fs::status(path, ignored)) || standard_descriptor(path);
}

/// The file that a write to `path` reaches, through any links.
fs::path destination_of(const std::string& path) {
  fs::path destination = fs::absolute(path);
  for (int links = 0; links < kMostLinks; ++links) {
    std::error_code error;
    destination = fs::weakly_canonical(destination, error);
    if (error) refuse("cannot write {}: {}", path, error.message());
    // A link that is left leads to a file that is yet to be made.
    const fs::path target = fs::read_symlink(destination, error);
    if (error) return destination;
    destination = destination.parent_path() / target;
  }
  refuse("cannot write {}: its links form a loop", path);
}

/// A file being written beside its destination, under a hidden name.
class StagedFile {
 public:
  StagedFile(std::string path, size_t number) : path_(std::move(path)) {
    if (const auto standard = standard_descriptor(path_)) {
      descriptor_ = dup(*standard);  // which keeps its place in the file
    } else if (is_stream(path_)) {
      descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    } else {
      destination_ = destination_of(path_);
      do {
        staged_ = destination_.parent_path() / fmt::format(".meshfuse-{}-{}", getpid(), number++);
        descriptor_ = open(staged_.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, 0666);
      } while (descriptor_ < 0 && errno == EEXIST);
    }
    if (descriptor_ < 0) refuse_file("write", path_);
    std::error_code absent;
    if (const auto old = fs::status(destination_, absent); fs::exists(old))
      fs::permissions(staged_, old.permissions(), absent);
  }
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;

  ~StagedFile() {
    close(descriptor_);
    if (!staged_.empty()) unlink(staged_.c_str());
  }

  void fill(std::span<const std::string_view> parts) const {
    for (std::string_view rest : parts) {
      while (!rest.empty()) {
        DeferredSignals::refuse_if_caught();
        const ssize_t written =
            write(descriptor_, rest.data(), std::min(rest.size(), kBytesBetweenSignalChecks));
        if (written < 0 && errno != EINTR) refuse_file("write", path_);
        if (written > 0) rest.remove_prefix(written);
      }
    }
    if (!staged_.empty() && fsync(descriptor_) != 0) refuse_file("write", path_);
  }

  void commit() {
    if (!staged_.empty() && rename(staged_.c_str(), destination_.c_str()) != 0) refuse_file("replace", path_);
    staged_.clear();
  }

 private:
  std::string path_;
  fs::path destination_, staged_;  ///< empty for a stream
  int descriptor_ = -1;
};

}  // namespace

bool is_standard_output(const std::string& path) { return standard_descriptor(path) == STDOUT_FILENO; }

void check_output_path(const std::string& path, std::span<const std::string> kept) {
  if (path.empty() || is_stream(path)) return;
  const fs::path destination = destination_of(path);
  if (fs::is_directory(destination)) refuse("cannot write {}: it is a folder", path);
  if (access(destination.parent_path().c_str(), W_OK) != 0) refuse_file("write", path);
  if (fs::exists(destination) && access(destination.c_str(), W_OK) != 0) refuse_file("write", path);
  for (const std::string& other : kept) {
    if (!other.empty() && !is_stream(other) && destination_of(other) == destination) {
      refuse("writing {} would overwrite another file of this run", path);
    }
  }
}

void write_output_files(std::span<const OutputFile> files) {
  const DeferredSignals signals;
  std::list<StagedFile> staged;
  for (const OutputFile& file : files) staged.emplace_back(file.path, staged.size()).fill(file.parts);
  DeferredSignals::refuse_if_caught();
  for (StagedFile& file : staged) file.commit();
}

}  // namespace meshfuse::command
