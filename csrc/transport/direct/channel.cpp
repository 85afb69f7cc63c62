#include "transport/direct/channel.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <string>

namespace fused_gather::direct {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Long enough to bridge the jitter between ranks in one call, which a wake-up would add to.
constexpr auto kSpinTime = 200us;
// How often a sleeper looks for dead peers, Ctrl-C and its deadline.
constexpr std::chrono::nanoseconds kPollTime = 50ms;

static_assert(std::atomic<uint32_t>::is_always_lock_free && sizeof(std::atomic<uint32_t>) == 4);
static_assert(std::atomic<uint64_t>::is_always_lock_free);

void futex(std::atomic<uint32_t>& word, int op, uint32_t value, const timespec* timeout) {
  // Any result is fine: callers read the word again.
  syscall(SYS_futex, &word, op, value, timeout, nullptr, 0);
}

} // namespace

struct Channel::Shared {
  // The first failure: its step << 32 | its rank << 8 | its kind. Later ones only follow from it.
  // It guards no other memory, so relaxed accesses do.
  alignas(4096) std::atomic<uint64_t> failure;
};

struct Channel::Mailbox {
  alignas(128) std::atomic<uint32_t> posted;
  alignas(128) std::atomic<uint32_t> sleepers;
  Slot slots[2];
};

size_t Channel::memory_bytes(int num_ranks) {
  return sizeof(Shared) + num_ranks * sizeof(Mailbox);
}

Channel::Channel(void* memory, int rank, int num_ranks, Surroundings& surroundings)
    : shared_(static_cast<Shared*>(memory)),
      mailboxes_(reinterpret_cast<Mailbox*>(shared_ + 1)),
      rank_(rank),
      num_ranks_(num_ranks),
      surroundings_(surroundings) {}

Channel::Slot& Channel::outbox() {
  return mailboxes_[rank_].slots[(step_ + 1) % 2];
}

const Channel::Slot& Channel::inbox(int rank) const {
  return mailboxes_[rank].slots[step_ % 2];
}

void Channel::post() {
  Mailbox& mine = mailboxes_[rank_];
  // Releases the slot. This store and load, and the sleeper's pair, are sequentially consistent:
  // either we see the sleeper, or it sees the step.
  mine.posted.store(++step_, std::memory_order_seq_cst);
  if (mine.sleepers.load(std::memory_order_seq_cst) != 0) {
    futex(mine.posted, FUTEX_WAKE, INT_MAX, nullptr);
  }
}

bool Channel::has_posted(int rank) const {
  return mailboxes_[rank].posted.load(std::memory_order_acquire) != step_ - 1;
}

void Channel::await() {
  const auto start = Clock::now();
  for (int rank = 0; rank < num_ranks_; ++rank) {
    if (!spin_for(rank)) {
      sleep_for(rank, start);
    }
  }
  // A late rank must not succeed in a call that its peers have given up.
  check_usable();
}

bool Channel::spin_for(int rank) const {
  if (has_posted(rank)) {
    return true;
  }
  for (const auto end = Clock::now() + kSpinTime; Clock::now() < end;) {
    // With more ranks than cores, the peer may be waiting for this very core.
    sched_yield();
    if (has_posted(rank)) {
      return true;
    }
  }
  return false;
}

void Channel::sleep_for(int rank, Clock::time_point start) {
  Mailbox& theirs = mailboxes_[rank];
  while (true) {
    theirs.sleepers.fetch_add(1, std::memory_order_seq_cst);
    if (theirs.posted.load(std::memory_order_seq_cst) == step_ - 1) {
      const timespec poll{0, kPollTime.count()};
      futex(theirs.posted, FUTEX_WAIT, step_ - 1, &poll);
    }
    theirs.sleepers.fetch_sub(1, std::memory_order_relaxed);
    if (has_posted(rank)) {
      return;
    }
    // Every peer, since one may die while another is merely slow. A peer that posted and then
    // left has done its part, so look at the counter again after finding it gone.
    for (int peer = rank; peer < num_ranks_; ++peer) {
      if (!has_posted(peer) && !surroundings_.is_present(peer) && !has_posted(peer)) {
        record(Failure::kGone, peer);
      }
    }
    if (Clock::now() - start > surroundings_.timeout()) {
      record(Failure::kTimedOut, rank);
    }
    check_usable();
    surroundings_.check_interrupt();
  }
}

void Channel::abandon() {
  record(Failure::kAbandoned, rank_);
}

void Channel::record(Failure failure, int rank) {
  uint64_t none = 0;
  shared_->failure.compare_exchange_strong(
      none,
      uint64_t{step_} << 32 | static_cast<uint64_t>(rank) << 8 | static_cast<uint64_t>(failure),
      std::memory_order_relaxed);
}

void Channel::check_usable() const {
  const uint64_t word = shared_->failure.load(std::memory_order_relaxed);
  if (word == 0) {
    return;
  }
  const auto step = static_cast<uint32_t>(word >> 32);
  std::string text =
      "rank " + std::to_string(word >> 8 & 0xffffff) + " of " + std::to_string(num_ranks_) + " ";
  switch (static_cast<Failure>(word & 0xff)) {
    case Failure::kGone:
      text += "died, or destroyed the group, before it posted step " + std::to_string(step);
      break;
    case Failure::kTimedOut:
      text += "timed out: after " + std::to_string(surroundings_.timeout().count()) +
              " ms it had posted step " + std::to_string(step - 1) + ", expected step " +
              std::to_string(step);
      break;
    default:
      text += "was interrupted, or failed, in step " + std::to_string(step);
  }
  throw ChannelError(text);
}

} // namespace fused_gather::direct
