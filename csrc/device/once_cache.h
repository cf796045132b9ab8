#pragma once

#include <cstddef>
#include <exception>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "meshfuse/error.h"
#include "support/fork.h"
#include "support/work_lock.h"

namespace meshfuse {

/// Values that are slow to make, by key. When several threads want one, as in-process ranks do, one makes
/// it and the rest wait. They share its Error, but if it is interrupted or lost in a fork, the next takes
/// over. Failures are not kept, and only the most recently used values are.
template <typename Value>
class OnceCache {
 public:
  explicit OnceCache(std::size_t capacity = 1024) : capacity_(capacity) {}

  template <typename Make>
  Value get(const std::string& key, const Make& make) {
    const std::shared_ptr<Entry> entry = entry_for(key);
    const std::scoped_lock making(entry->making);
    if (entry->error) std::rethrow_exception(entry->error);
    if (entry->value) return *entry->value;
    try {
      Value value = make();
      const std::scoped_lock lock(mutex_);
      return entry->value.emplace(std::move(value));
    } catch (const Error&) {
      const std::scoped_lock lock(mutex_);
      entry->error = std::current_exception();
      erase(key);
      throw;
    }
  }

 private:
  struct Entry {
    std::string key;
    WorkLock making;
    std::optional<Value> value;
    std::exception_ptr error;
  };
  using Entries = std::list<std::shared_ptr<Entry>>;

  std::shared_ptr<Entry> entry_for(const std::string& key) {
    std::shared_ptr<Entry> evicted;  // destroyed after the lock is released
    const std::scoped_lock lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return entries_.front();
    }
    auto entry = std::make_shared<Entry>();
    entry->key = key;
    entries_.push_front(entry);
    index_.emplace(entry->key, entries_.begin());
    if (entries_.size() > capacity_) {
      evicted = entries_.back();
      erase(evicted->key);
    }
    return entry;
  }

  void erase(std::string_view key) {
    if (const auto node = index_.extract(key)) entries_.erase(node.mapped());
  }

  std::size_t capacity_;
  ForkSafeMutex mutex_;
  Entries entries_;  ///< the most recently used first
  std::unordered_map<std::string_view, typename Entries::iterator> index_;
};

}  // namespace meshfuse
