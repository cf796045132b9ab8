#include "compile/tuning_record.h"

#include <fmt/core.h>

#include "device/disk_cache.h"

namespace meshfuse::compile {
namespace {

// Raise it when a variant's number changes its meaning.
constexpr int kTuningRecordVersion = 1;

std::string tuning_key(const Plan& plan, const Target& target, bool is_emulator) {
  std::string key =
      fmt::format("tuning record {} of {} variants\n{} {} with {} multiprocessors\n", kTuningRecordVersion,
                  kLaunchVariants, is_emulator ? "emulated" : "real", target.arch(), target.multiprocessors);
  for (const auto& [position, kernel] : plan.kernels()) key += kernel->source;
  for (const Expr& guard : plan.guards) key += to_string(guard) + "\n";
  return key;
}

}  // namespace

int recorded_variant(const Plan& plan, const Target& target, bool is_emulator) {
  const auto record = DiskCache::from_environment().load(tuning_key(plan, target, is_emulator));
  for (int variant = 1; variant < kLaunchVariants; ++variant) {
    if (record == std::to_string(variant)) return variant;
  }
  return 0;
}

void record_variant(const Plan& plan, const Target& target, bool is_emulator, int variant) {
  DiskCache::from_environment().store(tuning_key(plan, target, is_emulator), std::to_string(variant));
}

}  // namespace meshfuse::compile
