// Each process group's channel: agreed on at its first collective, and released with the group.
#pragma once

#include <unistd.h>

#include <memory>
#include <mutex>
#include <optional>

#include "transport/direct/channel.h"
#include "transport/direct/segment.h"
#include "transport/group.h"

namespace fused_gather::direct {

// What only the interpreter can do. The Python module sets both.
struct Hooks {
  void (*check_interrupt)() = nullptr;
  // Has GroupState::close_ledgers(group), and then release(group), called once the group is gone.
  // For a group that has made a call on a GPU, also has CUDA graphs reported to staged::Capture.
  void (*watch_group)(const std::string& name, const void* group, bool is_on_gpu) = nullptr;
};
inline Hooks hooks;

class Connection final : public Surroundings {
 public:
  // A collective: the ranks try to share memory.
  explicit Connection(const Group& group);

  // Why the ranks cannot share memory, or nothing if they do.
  const std::string& refusal() const {
    return refusal_;
  }
  pid_t pid() const {
    return pid_;
  }
  // For a forked child, which must not look like this rank to its peers.
  void forget_memory() {
    segment_.forget();
  }

  // Exclusive use of the channel for one call. Leaving a call half done fails the group, since
  // the peers would otherwise take this rank's next call for the rest of this one.
  class Session {
   public:
    explicit Session(Connection& connection);
    ~Session();
    Channel& channel() {
      return *connection_.channel_;
    }
    void finish() {
      finished_ = true;
    }

   private:
    Connection& connection_;
    std::lock_guard<std::recursive_mutex> lock_;
    bool finished_ = false;
  };

  bool is_present(int rank) override;
  std::chrono::milliseconds timeout() override;
  void check_interrupt() override;

 private:
  // Returns the first rank's reason why not, or nothing.
  std::string rendezvous(const Group& group);

  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
  pid_t pid_;
  Segment segment_;
  std::optional<Channel> channel_;
  std::string refusal_;
  // Recursive, so that a signal handler that calls in gets an error instead of a deadlock.
  std::recursive_mutex mutex_;
  bool in_session_ = false;
};

} // namespace fused_gather::direct
