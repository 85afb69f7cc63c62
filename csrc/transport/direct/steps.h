// One call's steps on a channel. The first carries the ranks' claims, beside any data.
#pragma once

#include "plan/agreement.h"
#include "transport/direct/connection.h"

namespace fused_gather::direct {

template <Call T>
class Steps {
 public:
  Steps(const Group& group, Connection& connection, const T& call)
      : group_(group),
        proposal_(call, group.member),
        session_(connection),
        channel_(session_.channel()),
        largest_piece_bytes_(proposal_.claim().largest_piece_bytes) {
    channel_.outbox().claim = proposal_.claim();
    if (proposal_.claim().digest == 0) {
      agree();
    }
  }

  const typename T::Plan& plan() const {
    return proposal_.plan();
  }

  bool has_agreed() const {
    return agreed_;
  }

  // Spends a step on the claims alone. All ranks whose calls fit must do so, or none.
  void agree() {
    channel_.post();
    await();
  }

  // Runs send(step, outbox), meanwhile(step) and receive(step) until the largest piece of any rank
  // is through, at `step_bytes` a step. Returns the number of steps.
  template <typename Send, typename Meanwhile, typename Receive>
  int64_t run(int64_t step_bytes, Send send, Meanwhile meanwhile, Receive receive) {
    int64_t step = 0;
    do {
      send(step, channel_.outbox().data);
      channel_.post();
      meanwhile(step);
      await();
      receive(step);
    } while (++step * step_bytes < largest_piece_bytes_);
    session_.finish();
    return step;
  }

  const std::byte* inbox(int rank) const {
    return channel_.inbox(rank).data;
  }

 private:
  void await() {
    channel_.await();
    if (std::exchange(agreed_, true)) {
      return;
    }
    const auto claim_of = [this](int rank) { return channel_.inbox(rank).claim; };
    if (!claims_fit(group_.member.num_ranks, claim_of)) {
      report_mismatch();
    }
    for (int rank = 0; rank < group_.member.num_ranks; ++rank) {
      largest_piece_bytes_ = std::max(largest_piece_bytes_, claim_of(rank).largest_piece_bytes);
    }
  }

  // Every rank saw the same claims, so every rank takes this one further step.
  [[noreturn]] void report_mismatch() {
    const Report mine = proposal_.report();
    std::memcpy(channel_.outbox().data, &mine, sizeof(Report));
    channel_.post();
    channel_.await();
    std::vector<Report> reports(group_.member.num_ranks);
    for (int rank = 0; rank < group_.member.num_ranks; ++rank) {
      std::memcpy(&reports[rank], inbox(rank), sizeof(Report));
    }
    session_.finish();
    raise_mismatch(group_.name, reports);
  }

  const Group& group_;
  const Proposal<T> proposal_;
  Connection::Session session_;
  Channel& channel_;
  int64_t largest_piece_bytes_;
  bool agreed_ = false;
};

} // namespace fused_gather::direct
