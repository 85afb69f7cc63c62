// Finds ranks that disagree on a call, with no work for the device and no wait for it.
//
// Each rank notes its calls, and adds a hash of each batch of them to a counter in the group's
// store. The hashes cancel out if the calls fit. Only if they do not are the notes exchanged.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "plan/agreement.h"
#include "plan/graph_call.h"
#include "transport/group.h"

namespace fused_gather::staged {

class Ledger {
 public:
  // A group's first calls are compared one by one, before they send anything.
  static constexpr int64_t kFirstCalls = 16;
  // A call that may take a pipeline has up to two notes before its own.
  static constexpr int64_t kFirstPreludes = 2 * kFirstCalls;
  // A later batch is compared some calls after its end, when the other ranks are past it too.
  static constexpr size_t kBatchCalls = 192;
  static constexpr size_t kDelayCalls = 64;

  struct Description {
    std::string call;
    std::string_view remedy;
  };
  struct Entry {
    // 0 for an eager call, 1 for a GraphCall, and a digest of those for a CUDA graph's replay.
    uint64_t form = 0;
    Claim claim;
    std::shared_ptr<const Description> text;
  };

  // The keys' prefix must be the same on all ranks, and new to the store.
  Ledger(const Group& group, at::DeviceType device, std::string prefix);

  // Raises if this call, or an earlier one, does not fit those of the other ranks. The result has
  // no text if the ledger has stopped comparing.
  template <typename T>
  Entry note(const T& call, const Claim& claim) {
    const std::lock_guard lock(mutex_);
    if (!is_on_) {
      return {};
    }
    // Calls repeat, and describing one takes longer than all else here.
    auto& text = texts_[claim.digest + claim.balance];
    if (!text) {
      text = std::make_shared<const Description>(Description{call.describe(), T::kRemedy});
    }
    if constexpr (std::is_same_v<T, GraphCall>) {
      num_preludes_ += call.is_prelude;
    }
    const Entry entry{std::is_same_v<T, GraphCall>, claim, text};
    add(entry);
    return entry;
  }
  void note(const Entry& entry);

  // For the group's end: the error, if the calls since the last comparison do not fit.
  std::string close() noexcept;

 private:
  struct Note {
    // A digest of the form and of the backend's count of its collectives. A peer's graph may hold
    // calls that it does not note, so only this tells whether two notes can be compared.
    uint64_t turn;
    Claim claim;
    std::shared_ptr<const Description> text;
  };
  struct Batch {
    int64_t index = -1;
    int64_t first_call = 0;
    std::vector<Note> notes;
    // The counter when it was last seen.
    int64_t total = 0;
  };

  void add(const Entry& entry);
  Batch post();
  void publish(const Batch& batch);
  // The error, or nothing if the calls fit or some rank did not come.
  std::string compare(Batch& batch, bool may_wait, bool has_sent);
  std::string find_misfit(const Batch& batch, bool has_sent);
  std::string key(int64_t batch, int rank = -1) const;
  bool is_complete(int64_t total) const;

  const std::string group_name_;
  const Member member_;
  const std::string prefix_;
  const std::string graphs_key_;
  const c10::intrusive_ptr<c10d::Store> store_;
  // The group owns it, and has ended before the ledger is closed.
  c10d::Backend* const backend_;
  const int process_;
  const std::atomic<bool>& has_graphs_;

  std::mutex mutex_;
  bool is_on_;
  std::unordered_map<uint64_t, std::shared_ptr<const Description>> texts_;
  std::vector<Note> notes_;
  Batch last_;
  int64_t num_calls_ = 0;
  int64_t num_preludes_ = 0;
  bool is_in_first_calls_ = true;
  int64_t num_batches_ = 0;
  // A batch for which some rank did not come in time. No rank is waited for until it has.
  std::optional<int64_t> overdue_;
};

} // namespace fused_gather::staged
