// Makes a mistake on any rank the same error on every rank.
//
// Ranks first compare digests of their calls. Only if those differ do they exchange reports.
#pragma once

#include <array>
#include <optional>

#include "call.h"

namespace fused_gather {

// Zero-terminated text of a fixed size, so that ranks can exchange it like any other bytes.
using Report = std::array<char, 768>;

Report to_report(const std::string& text);

// A call whose checks have run, with any error held back until the peers have heard of it.
class Proposal {
 public:
  Proposal(const Call& call, int rank, int num_ranks);

  bool is_valid() const {
    return plan_.has_value();
  }
  const Plan& plan() const {
    return *plan_;
  }
  // 0 for an invalid call.
  uint64_t digest() const {
    return digest_;
  }
  // Equal on all ranks, given the same digests.
  bool agrees_with(uint64_t peer_digest) const {
    return is_valid() && peer_digest == digest_;
  }
  Report report() const;

 private:
  const Call& call_;
  std::optional<Plan> plan_;
  uint64_t digest_ = 0;
  std::string problem_;
};

[[noreturn]] void raise_mismatch(const std::string& group_name, const std::vector<Report>& reports);

} // namespace fused_gather
