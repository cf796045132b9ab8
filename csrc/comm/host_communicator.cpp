#include "comm/host_communicator.h"

#include <algorithm>
#include <map>

#include "comm/groups.h"
#include "comm/host_sum.h"
#include "device/device.h"
#include "support/check.h"

namespace meshfuse {
namespace {

/// Device memory as the host can reach it during one call: the emulator's as it is, a GPU's by copies.
class Staging {
 public:
  Staging(const Device& device, const CommunicationSite& site) : device_(device), stream_(site.stream) {
    if (device.impl().is_capturing(stream_)) {
      fail("{}: ranks that communicate through host memory cannot be captured in a CUDA graph", site.step);
    }
  }

  std::byte* for_reading(const void* memory, std::size_t bytes) {
    if (device_.kind() == DeviceKind::Emulator) return offset_by(memory, 0);
    std::byte* copy = copies_.emplace_back(bytes).data();
    device_.copy_to_host(copy, memory, bytes, stream_);
    return copy;
  }
  /// The bytes arrive with `write_back`.
  std::byte* for_writing(void* memory, std::size_t bytes) {
    if (device_.kind() == DeviceKind::Emulator) return offset_by(memory, 0);
    return results_.emplace_back(memory, std::vector<std::byte>(bytes)).second.data();
  }
  void write_back() {
    for (const auto& [memory, bytes] : results_)
      device_.copy_from_host(memory, bytes.data(), bytes.size(), stream_);
  }

 private:
  const Device& device_;
  Stream stream_;
  std::vector<std::vector<std::byte>> copies_;
  std::vector<std::pair<void*, std::vector<std::byte>>> results_;
};

/// `count` elements dealt to a group's members in chunks; late ones may be short or empty.
struct Chunks {
  std::size_t count;
  int members;
  DType dtype;

  std::size_t start(int position) const {
    return std::min(count, (count + members - 1) / members * position) * size_of(dtype);
  }
  std::size_t bytes(int position) const { return start(position + 1) - start(position); }
};

class HostCommunicator final : public CommunicatorImpl {
 public:
  HostCommunicator(std::shared_ptr<HostLink> link, Device device, std::vector<int> nodes)
      : link_(std::move(link)), device_(std::move(device)), nodes_(std::move(nodes)) {}

  int rank() const override { return link_->rank(); }
  int size() const override { return link_->size(); }
  const Device& device() const override { return device_; }
  std::string description() const override { return link_->name(); }
  std::span<const int> nodes() const override { return nodes_; }

  GroupId prepare(const Partition& partition, std::string_view /*step*/) override {
    if (const auto found = ids_.find(partition); found != ids_.end()) return found->second;
    groups_.push_back(RankGroup::of(partition, rank(), size()));
    return ids_[partition] = static_cast<GroupId>(groups_.size() - 1);
  }

  void all_gather(GroupId id, const void* source, void* target, std::size_t bytes,
                  const CommunicationSite& site) override {
    send_parts(groups_.at(id), source, 0, target, bytes, site);
  }

  void all_to_all(GroupId id, const void* source, void* target, std::size_t bytes,
                  const CommunicationSite& site) override {
    send_parts(groups_.at(id), source, bytes, target, bytes, site);
  }

  void broadcast(GroupId id, const void* source, void* target, std::size_t bytes, int root,
                 const CommunicationSite& site) override {
    const RankGroup& group = groups_.at(id);
    if (group.size() == 0) return;
    std::vector<Message> sends;
    if (group.position == root) {
      for (const int member : group.members) sends.push_back({member, offset_by(source, 0), bytes});
    }
    const Message receive{group.members.at(root), target, bytes};
    exchange(sends, {&receive, 1}, site);
  }

  void reduce_scatter(GroupId id, const void* source, void* target, std::size_t count, DType dtype,
                      const CommunicationSite& site) override {
    const RankGroup& group = groups_.at(id);
    if (group.size() == 0) return;
    sum_own_chunk(group, source, target, {count * group.size(), group.size(), dtype}, site);
  }

  // Each element is summed on one rank only, so all get the same bits.
  void all_reduce(GroupId id, const void* source, void* target, std::size_t count, DType dtype,
                  const CommunicationSite& site) override {
    const RankGroup& group = groups_.at(id);
    if (group.size() == 0) return;
    const Chunks chunks{count, group.size(), dtype};
    std::byte* own = offset_by(target, chunks.start(group.position));
    sum_own_chunk(group, source, own, chunks, site);
    std::vector<Message> sends, receives;
    for (int i = 0; i < group.size(); ++i) {
      sends.push_back({group.members[i], own, chunks.bytes(group.position)});
      receives.push_back({group.members[i], offset_by(target, chunks.start(i)), chunks.bytes(i)});
    }
    exchange(sends, receives, site);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                const CommunicationSite& site) override {
    check();
    if (!deliver_to_self(device_, rank(), sends, receives, site.stream)) return;
    Staging staging(device_, site);
    std::vector<Message> outgoing, incoming;
    for (const auto& [peer, data, bytes] : sends) {
      if (peer != rank()) outgoing.push_back({peer, staging.for_reading(data, bytes), bytes});
    }
    for (const auto& [peer, data, bytes] : receives) {
      if (peer != rank()) incoming.push_back({peer, staging.for_writing(data, bytes), bytes});
    }
    link_->transfer(outgoing, incoming, HostLink::Channel::Tensors, site.step);
    staging.write_back();
  }

  std::vector<std::string> all_gather_host(std::string_view bytes, std::string_view what) override {
    return link_->all_gather(bytes, what);
  }

  void check() const override { link_->check(); }
  void synchronize(Stream stream) override {
    device_.synchronize(stream);
    check();
  }
  void abort(std::string_view reason) noexcept override { link_->abort(reason); }

 private:
  /// Member i is sent the bytes at i * `source_stride`, and its own arrive as part i of `target`.
  void send_parts(const RankGroup& group, const void* source, std::size_t source_stride, void* target,
                  std::size_t bytes, const CommunicationSite& site) {
    std::vector<Message> sends, receives;
    for (int i = 0; i < group.size(); ++i) {
      sends.push_back({group.members[i], offset_by(source, i * source_stride), bytes});
      receives.push_back({group.members[i], offset_by(target, i * bytes), bytes});
    }
    exchange(sends, receives, site);
  }

  void sum_own_chunk(const RankGroup& group, const void* source, void* target, const Chunks& chunks,
                     const CommunicationSite& site) {
    check();
    const std::size_t bytes = chunks.bytes(group.position);
    if (group.size() == 1) return copy_locally(device_, target, source, bytes, site.stream);
    Staging staging(device_, site);
    std::byte* own = staging.for_reading(source, chunks.start(group.size()));
    std::vector<std::byte> received(bytes * group.size());
    std::vector<Message> sends, receives;
    std::vector<const std::byte*> addends;
    for (int i = 0; i < group.size(); ++i) {
      sends.push_back({group.members[i], own + chunks.start(i), chunks.bytes(i)});
      receives.push_back({group.members[i], received.data() + i * bytes, bytes});
      addends.push_back(i == group.position ? own + chunks.start(i) : received.data() + i * bytes);
    }
    link_->transfer(sends, receives, HostLink::Channel::Tensors, site.step);
    host_sum(addends, staging.for_writing(target, bytes), bytes / size_of(chunks.dtype), chunks.dtype);
    staging.write_back();
  }

  std::shared_ptr<HostLink> link_;
  Device device_;
  std::vector<int> nodes_;
  std::map<Partition, GroupId> ids_;
  std::vector<RankGroup> groups_;
};

}  // namespace

std::shared_ptr<CommunicatorImpl> make_host_communicator(std::shared_ptr<HostLink> link, Device device,
                                                         std::vector<int> nodes) {
  return std::make_shared<HostCommunicator>(std::move(link), std::move(device), std::move(nodes));
}

}  // namespace meshfuse
