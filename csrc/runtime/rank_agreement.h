#pragma once

#include "compile/program.h"
#include "meshfuse/communicator.h"
#include "runtime/agreed_sizes.h"
#include "support/fork.h"
#include "support/work_lock.h"

namespace meshfuse {

/// Makes sure that all ranks run the same program with the same options, at the same sizes.
///
/// Whether a call is compared depends only on the sizes that have been agreed before, which all ranks
/// know alike.
class RankAgreement {
 public:
  RankAgreement(const compile::Program& program, Communicator communicator, bool every_call);

  /// Every rank throws the same Error, which names the difference. The communicator stays usable.
  void check(const compile::Signature& signature);
  bool checks_every_call() const { return every_call_; }

 private:
  bool needs_comparing(std::span<const int64_t> sizes);
  /// Refuses the first line in which a rank's text differs from rank 0's.
  void compare_lines(const std::string& text, std::string_view subject, const std::string& what) const;
  std::vector<std::string> exchange(const std::string& text, const std::string& what) const;

  const compile::Program& program_;
  Communicator communicator_;
  bool every_call_;
  std::string program_text_, options_text_;
  WorkLock comparing_;
  ForkSafeMutex mutex_;
  AgreedSizes agreed_;
};

}  // namespace meshfuse
