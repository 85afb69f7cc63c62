// Each process group's channel: agreed on at its first collective, and released with the group.
#pragma once

#include <unistd.h>

#include <memory>
#include <mutex>
#include <optional>

#include "direct/channel.h"
#include "direct/segment.h"
#include "group.h"

namespace fused_gather::direct {

// What only the interpreter can do. The Python module sets both.
struct Hooks {
  void (*check_interrupt)() = nullptr;
  // Has release(group) called once the group is gone.
  void (*watch_group)(const std::string& name, const void* group) = nullptr;
};
inline Hooks hooks;

class Connection final : public Surroundings {
 public:
  explicit Connection(const Group& group) : group_(group), pid_(getpid()) {}

  // Null if the ranks cannot share memory. The first call for a group is a collective.
  static std::shared_ptr<Connection> of(const Group& group, bool required);
  static void release(const void* group);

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
  struct Registry;
  static Registry& registry();

  // Returns the first rank's reason why not, or nothing.
  std::string rendezvous(const Group& group);

  // Weak, but it keeps a new group from taking this one's address, which is the registry's key.
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
  pid_t pid_;
  Segment segment_;
  std::optional<Channel> channel_;
  // Why there is no channel; unset before the rendezvous.
  std::optional<std::string> refusal_;
  // Recursive, so that a signal handler that calls in gets an error instead of a deadlock.
  std::recursive_mutex mutex_;
  bool in_session_ = false;
};

} // namespace fused_gather::direct
