#pragma once

#include <memory>
#include <string>
#include <vector>

#include "meshfuse/on_demand.h"

namespace meshfuse::harness {

/// The memory of one rank's on-demand call. As a caching allocator's other users might, it writes to each
/// block on the call's stream just before giving it and just after getting it back. The emulator then finds a
/// race if the other stream touches a block too early or too late.
class ScribbledBlocks : public BlockSource {
 public:
  ScribbledBlocks(const Executor& executor, OnDemandCall call);

  /// Runs the call and waits for it. The inputs are scribbled on too. The outputs last until the next run.
  DeviceTensors run_on(const DeviceTensors& inputs);

  void* acquire(int block) override;
  void* acquire_in_place(int block, int dying) override;
  void release(int block) noexcept override { scribble('-', block); }

  OnDemandCall call;
  std::vector<void*> addresses;  ///< by block
  /// "+y" for acquired, "-x" for released and "=x" for written over. A temporary is named by its bytes.
  std::vector<std::string> events;

 protected:
  Executor executor_;

 private:
  void scribble(char sign, int id);

  DeviceTensors inputs_;
  std::vector<std::shared_ptr<void>> owners_;
};

}  // namespace meshfuse::harness
