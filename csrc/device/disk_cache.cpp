#include "device/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "device/files.h"
#include "support/check.h"
#include "support/environment.h"

// An entry is a checksum, the whole key and the value, so neither a torn file nor a clash of hashes can
// give a wrong value. It is renamed into place, and nothing takes a lock that a stopped rank could hold.
namespace meshfuse {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kDefaultMegabytes = 1024;
constexpr std::uint64_t kBlockBytes = 4096;
constexpr std::string_view kEntryPrefix = "meshfuse-";
constexpr size_t kDigestBytes = 16;

std::string digest(std::string_view bytes) {
  return fmt::format("{:016x}", std::hash<std::string_view>{}(bytes));
}

std::string heading(std::string_view key) { return fmt::format(" {}\n{}", key.size(), key); }

std::uint64_t blocks_of(std::uint64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes; }

std::string default_cache_folder() {
  if (const std::string caches = environment("XDG_CACHE_HOME"); !caches.empty()) return caches + "/meshfuse";
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/meshfuse";
}

}  // namespace

DiskCache::DiskCache(std::string folder, std::uint64_t max_bytes)
    : folder_(max_bytes == 0 ? "" : std::move(folder)), max_bytes_(max_bytes) {
  while (folder_.size() > 1 && folder_.back() == '/') folder_.pop_back();
}

DiskCache DiskCache::from_environment() {
  std::uint32_t megabytes = kDefaultMegabytes;
  if (const std::string text = environment("MESHFUSE_CACHE_MB"); !text.empty()) {
    const auto given = parse_number<std::uint32_t>(text);
    if (!given)
      fail("MESHFUSE_CACHE_MB must be a whole number of megabytes, or 0 for no cache; got '{}'", text);
    megabytes = *given;
  }
  const std::string folder = environment("MESHFUSE_CACHE_DIR");
  return {folder.empty() ? default_cache_folder() : folder, std::uint64_t{megabytes} << 20};
}

// Entries are code that will run, so nobody else may be able to plant one.
bool DiskCache::is_private() const {
  struct stat status{};
  return stat(folder_.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::string DiskCache::path_of(std::string_view key) const {
  return fmt::format("{}/{}{}", folder_, kEntryPrefix, digest(key));
}

std::optional<std::string> DiskCache::load(std::string_view key) const {
  if (!is_private()) return std::nullopt;
  const std::string path = path_of(key);
  const std::optional<std::string> entry = read_file(path);
  if (!entry || entry->size() < kDigestBytes) return std::nullopt;
  const std::string_view body = std::string_view(*entry).substr(kDigestBytes);
  const std::string expected = heading(key);
  if (!entry->starts_with(digest(body)) || !body.starts_with(expected)) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);  // marks it as recently used
  return std::string(body.substr(expected.size()));
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  std::error_code ignored;
  fs::create_directories(fs::path(folder_).parent_path(), ignored);
  mkdir(folder_.c_str(), S_IRWXU);
  std::string entry = heading(key).append(value);
  entry.insert(0, digest(entry));
  if (!is_private() || entry.size() > max_bytes_) return;

  const std::string path = path_of(key);
  std::string draft = path + "-XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) return;
  const bool written = write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !written || rename(draft.c_str(), path.c_str()) != 0) {
    unlink(draft.c_str());
    return;
  }

  // The ledger is one byte long for each block stored, which saves listing the folder every time.
  const int ledger =
      open((folder_ + "/meshfuse.ledger").c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  const std::string marks(blocks_of(entry.size()), '.');
  if (write(ledger, marks.data(), marks.size()) != std::ssize(marks) ||
      static_cast<std::uint64_t>(lseek(ledger, 0, SEEK_END)) * kBlockBytes > max_bytes_) {
    [[maybe_unused]] const int result = ftruncate(ledger, static_cast<off_t>(blocks_of(evict())));
  }
  close(ledger);
}

std::uint64_t DiskCache::evict() const {
  struct Entry {
    fs::file_time_type used;
    std::uint64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;  // with the drafts of writers that were killed
  std::uint64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator at(folder_, error); !error && at != fs::directory_iterator();
       at.increment(error)) {
    std::error_code gone;
    const std::uint64_t bytes = blocks_of(at->file_size(gone)) * kBlockBytes;
    const std::string name = at->path().filename();
    const bool ours = name.starts_with(kEntryPrefix) &&
                      std::min(name.find_first_not_of("0123456789abcdef", kEntryPrefix.size()),
                               name.size()) == kEntryPrefix.size() + kDigestBytes;
    if (gone || !ours) continue;
    entries.push_back({at->last_write_time(gone), bytes, at->path()});
    total += bytes;
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (total <= max_bytes_ / 4 * 3) break;
    fs::remove(entry.path, error);
    total -= entry.bytes;
  }
  return total;
}

}  // namespace meshfuse
