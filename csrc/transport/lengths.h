// The exchange that tells a ragged collective its sizes. It takes the same transports as the data.
#pragma once

#include <ATen/ops/empty.h>

#include "transport/transport.h"

namespace fused_gather {

// Sends values[r] to rank r, or a single value to all, and returns what each rank sent this one.
template <typename T>
std::vector<T> trade(const Group& group, const std::vector<T>& values, at::Device device) {
  const int64_t num_ranks = group.member.num_ranks;
  at::Tensor sent = at::empty({std::ssize(values), sizeof(T)}, at::kByte);
  std::memcpy(sent.mutable_data_ptr(), values.data(), sent.nbytes());
  sent = sent.to(group.device_for_numbers(device));
  const auto transport = route(group, sent.device());
  const std::vector<int64_t> ones(num_ranks, 1);
  const at::Tensor received =
      values.size() == 1
          ? transport->run(AllGather{sent, 0, num_ranks}, /*async=*/false)
          : transport->run(AllToAll{sent, 0, num_ranks, 0, num_ranks, ones, ones}, /*async=*/false);
  std::vector<T> result(num_ranks);
  std::memcpy(result.data(), received.cpu().const_data_ptr(), received.nbytes());
  return result;
}

// One length from each rank, on the CPU. A digest travels beside each, so a mistake on any rank is
// the same error on all, on every transport.
template <Call T>
at::Tensor exchange_lengths(const Group& group, const T& call, int num_values) {
  struct Entry {
    uint64_t digest;
    int64_t length;
  };
  const int num_ranks = group.member.num_ranks;
  const at::Device device = call.input.device();
  const Proposal proposal(call, group.member);
  const uint64_t digest = proposal.claim().digest;
  std::vector<Entry> entries(num_values);
  for (int i = 0; digest != 0 && i < num_values; ++i) {
    entries[i] = {digest, proposal.plan().lengths[i]};
  }

  if (group.is_fake(device.type())) {
    call.plan(group.member);
    entries.resize(num_ranks, entries[0]); // as if its peers were like it
  } else {
    entries = trade(group, entries, device);
  }
  if (!claims_fit(num_ranks, [&](int rank) { return Claim{entries[rank].digest}; })) {
    raise_mismatch(group.name, trade(group, std::vector{proposal.report()}, device));
  }
  const at::Tensor lengths = at::empty({num_ranks}, at::kLong);
  std::ranges::transform(entries, lengths.mutable_data_ptr<int64_t>(), &Entry::length);
  return lengths;
}

} // namespace fused_gather
