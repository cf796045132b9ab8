#pragma once

#include <cstddef>
#include <future>
#include <list>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

namespace meshfuse {

/// Values that are slow to make, by key. When several threads want one, as in-process ranks do, one makes
/// it and the rest wait. Failures are not kept, and only the most recently used values are.
template <typename Value>
class OnceCache {
 public:
  explicit OnceCache(std::size_t capacity = 1024) : capacity_(capacity) {}

  template <typename Make>
  Value get(const std::string& key, const Make& make) {
    std::unique_lock lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      const std::shared_future<Value> value = found->second->value;
      lock.unlock();
      return value.get();
    }
    std::promise<Value> promise;
    entries_.push_front({key, promise.get_future().share()});
    index_.emplace(entries_.front().key, entries_.begin());
    if (entries_.size() > capacity_) erase(entries_.back().key);
    lock.unlock();
    try {
      Value value = make();
      promise.set_value(value);
      return value;
    } catch (...) {
      promise.set_exception(std::current_exception());
      lock.lock();
      erase(key);
      throw;
    }
  }

 private:
  struct Entry {
    std::string key;
    std::shared_future<Value> value;
  };

  void erase(std::string_view key) {
    if (const auto node = index_.extract(key)) entries_.erase(node.mapped());
  }

  std::size_t capacity_;
  std::mutex mutex_;
  std::list<Entry> entries_;  ///< the most recently used first
  std::unordered_map<std::string_view, typename std::list<Entry>::iterator> index_;
};

}  // namespace meshfuse
