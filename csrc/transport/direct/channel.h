// The direct transport's protocol: ranks take steps together through shared memory. No torch.
//
// In a step every rank writes its outbox, posts it, awaits its peers and reads their inboxes.
// Each rank has two slots, used in turn, and one counter of the steps that it has posted.
//
// Memory ordering. A post is a release and an await is an acquire, which gives both:
// - Reads of step t's slot follow the writes that came before post t.
// - Writes for step t + 2 follow await t + 1, and so follow every peer's reads of step t, which
//   came before that peer's post t + 1. No acknowledgement is needed.
// Nothing relies on x86's stronger order.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "plan/claim.h"

namespace fused_gather::direct {

// Two slots and the data passing through them should stay in a core's L2 cache.
constexpr int64_t kSlotBytes = 256 << 10;

// What a sleeping rank needs to know about the world.
class Surroundings {
 public:
  virtual ~Surroundings() = default;
  virtual bool is_present(int rank) = 0;
  virtual std::chrono::milliseconds timeout() = 0;
  // Throws if the user interrupted.
  virtual void check_interrupt() = 0;
};

// The group cannot be used any more.
struct ChannelError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Channel {
 public:
  struct Slot {
    alignas(128) Claim claim;
    alignas(128) std::byte data[kSlotBytes];
  };

  static size_t memory_bytes(int num_ranks);

  // `memory` starts zeroed and page-aligned, and is the same memory on every rank.
  Channel(void* memory, int rank, int num_ranks, Surroundings& surroundings);

  // Throws ChannelError if any rank has failed.
  void check_usable() const;

  Slot& outbox();
  void post();
  // Returns once every peer has posted this step. Throws ChannelError if one never will.
  void await();
  // Any rank's slot, this one's too, from await() until the next post().
  const Slot& inbox(int rank) const;

  // Tells every rank that this one gave up in the middle of a call.
  void abandon();

 private:
  enum class Failure : uint8_t { kNone, kGone, kTimedOut, kAbandoned };
  struct Shared;
  struct Mailbox;

  bool has_posted(int rank) const;
  bool spin_for(int rank) const;
  void sleep_for(int rank, std::chrono::steady_clock::time_point start);
  void record(Failure failure, int rank);

  Shared* shared_;
  Mailbox* mailboxes_;
  int rank_;
  int num_ranks_;
  Surroundings& surroundings_;
  // Steps that this rank has posted. A peer is never more than one away, so it may wrap.
  uint32_t step_ = 0;
};

} // namespace fused_gather::direct
