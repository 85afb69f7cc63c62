// Makes a mistake on any rank the same error on every rank.
//
// Ranks first exchange claims. Only if those do not fit do they exchange reports.
#pragma once

#include <array>
#include <concepts>
#include <optional>

#include "plan/arguments.h"
#include "plan/claim.h"

namespace fused_gather {

// One rank's arguments as given, which may be anything.
template <typename T>
concept Call = requires(const T call, Member member, const typename T::Plan plan) {
  { call.input } -> std::convertible_to<const at::Tensor&>;
  // Raises if the arguments are wrong, as far as this rank can tell alone.
  { call.plan(member) } -> std::same_as<typename T::Plan>;
  { call.claim(plan, member) } -> std::same_as<Claim>;
  { call.describe() } -> std::same_as<std::string>;
  // What to tell ranks whose calls are each valid, but do not fit.
  { T::kRemedy } -> std::convertible_to<std::string_view>;
};

class Digest {
 public:
  template <typename... Parts>
  static uint64_t of(const Parts&... parts) {
    Digest digest;
    (digest.add(parts), ...);
    return digest.hash_ | 1;
  }

 private:
  template <typename Part>
  void add(const Part& part) {
    if constexpr (std::is_same_v<Part, at::Tensor>) {
      add(part.scalar_type());
      add(part.device().type());
    } else if constexpr (requires { std::size(part); }) {
      add(std::size(part));
      for (const auto value : part) {
        add(value);
      }
    } else {
      hash_ = (hash_ + static_cast<uint64_t>(part) + 1) * 0x9e3779b97f4a7c15;
      hash_ = (hash_ ^ hash_ >> 32) * 0xd6e8feb86659fd93;
      hash_ ^= hash_ >> 32;
    }
  }

  uint64_t hash_ = 0;
};

// Whether the ranks' claims, claim_of(rank), fit. The answer is the same on every rank.
template <typename ClaimOf>
bool claims_fit(int num_ranks, ClaimOf claim_of) {
  const uint64_t digest = claim_of(0).digest;
  uint64_t balance = 0;
  for (int rank = 0; rank < num_ranks; ++rank) {
    const Claim claim = claim_of(rank);
    if (claim.digest != digest) {
      return false;
    }
    balance += claim.balance;
  }
  return digest != 0 && balance == 0;
}

// Zero-terminated text of a fixed size, so that ranks can exchange it like any other bytes.
using Text = std::array<char, 768>;

Text to_text(std::string_view text);

struct Report {
  Text call;
  Text remedy;
};

// A call whose checks have run, with any error held back until the peers have heard of it.
template <Call T>
class Proposal {
 public:
  Proposal(const T& call, Member member) : call_(call) {
    try {
      plan_ = call.plan(member);
      claim_ = call.claim(*plan_, member);
    } catch (const c10::ValueError& error) {
      problem_ = error.msg();
    }
  }

  // Only if the call is valid, as it is once the claims fit.
  const typename T::Plan& plan() const {
    return *plan_;
  }
  const Claim& claim() const {
    return claim_;
  }
  Report report() const {
    return {
        to_text(call_.describe() + (plan_ ? "" : "\n    error: " + problem_)),
        to_text(plan_ ? T::kRemedy : "")};
  }

 private:
  const T& call_;
  std::optional<typename T::Plan> plan_;
  Claim claim_;
  std::string problem_;
};

// `sent_as` is the call's number, if it has already run.
std::string describe_mismatch(
    std::string_view group_name,
    const std::vector<Report>& reports,
    std::optional<int64_t> sent_as);

[[noreturn]] void raise_mismatch(std::string_view group_name, const std::vector<Report>& reports);

} // namespace fused_gather
