// What this process remembers of each process group between calls.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "transport/group.h"

namespace fused_gather {

namespace direct {
class Connection;
}
namespace staged {
class Ledger;
}

// Runs a step until it has once returned. std::call_once can hang after an exception.
class Once {
 public:
  template <typename Step>
  void run(Step step) {
    if (done_.load(std::memory_order_acquire)) {
      return;
    }
    const std::lock_guard lock(mutex_);
    if (!done_.load(std::memory_order_relaxed)) {
      step();
      done_.store(true, std::memory_order_release);
    }
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> done_ = false;
};

struct GroupState {
  // Weak, but it keeps a new group from taking this one's address, which is the registry's key.
  const c10::weak_intrusive_ptr<c10d::ProcessGroup> group;
  Once transport_compared = {};
  Once check_compared = {};
  Once connected = {};
  std::shared_ptr<direct::Connection> connection = {};
  // For the group's keys in its store. Empty if it has no store, or no peers.
  std::string key_prefix = {};
  // Whether this rank has traced a graph with torch's own collective. The key "graphs" says so of
  // any.
  std::atomic<bool> has_graphs = false;
  // For the CPU and for the GPU, whose calls need not be in one order.
  std::array<Once, 2> ledger_opened = {};
  std::array<std::shared_ptr<staged::Ledger>, 2> ledgers = {};
  std::atomic<bool> lacks_coalesced_gather = false;
  std::atomic<bool> lacks_coalesced_reduction = false;

  static std::shared_ptr<GroupState> of(const c10::intrusive_ptr<c10d::ProcessGroup>& group);
  // For a group that is gone, or whose process is ending. Returns the error if its ranks' last
  // calls did not fit.
  static std::string close_ledgers(const void* group);
  // For a group that is gone.
  static void release(const void* group);
};

} // namespace fused_gather
