#include "transport/direct/connection.h"

#include <sys/syscall.h>

#include <system_error>
#include <unordered_set>

#include "plan/agreement.h"
#include "transport/group_state.h"

namespace fused_gather::direct {

Connection::Connection(const Group& group) : group_(group.state().group), pid_(getpid()) {
  refusal_ = rendezvous(group);
}

std::string Connection::rendezvous(const Group& group) {
  if (const std::string backend = group.backend_name(at::kCPU); backend != "gloo") {
    return "its CPU backend is '" + backend + "', not gloo";
  }
  const int rank = group.member.rank;
  const size_t bytes = Channel::memory_bytes(group.member.num_ranks);

  struct Outcome {
    pid_t pid;
    Text problem;
  } mine{pid_, {}};
  const auto attempt = [&mine](auto step) {
    try {
      step();
    } catch (const std::system_error& error) {
      mine.problem = to_text(error.what());
    }
  };

  Segment::Address address{};
  if (rank == 0) {
    attempt([&] { address = segment_.create(bytes); });
  }
  address = group.exchange(address)[0];
  if (address.pid != 0) {
    attempt([&] {
      if (rank != 0) {
        segment_.open(address);
      }
      segment_.join(rank, bytes);
    });
  }

  std::unordered_set<pid_t> pids;
  int peer = 0;
  for (const Outcome& outcome : group.exchange(mine)) {
    // Threads of one process cannot see each other's locks, so would think each other dead.
    const bool is_thread = !pids.insert(outcome.pid).second;
    if (outcome.problem[0] != '\0' || is_thread) {
      segment_.close();
      return c10::str(
          "rank ", peer, ": ",
          outcome.problem[0] != '\0' ? outcome.problem.data() : "shares a process with a peer");
    }
    ++peer;
  }
  channel_.emplace(segment_.memory(), rank, group.member.num_ranks, *this);
  return "";
}

Connection::Session::Session(Connection& connection)
    : connection_(connection), lock_(connection.mutex_) {
  TORCH_CHECK(
      !connection.in_session_,
      "a signal handler started a collective inside another; set a flag in the handler instead");
  connection.channel_->check_usable();
  connection.in_session_ = true;
}

Connection::Session::~Session() {
  connection_.in_session_ = false;
  if (!finished_) {
    connection_.channel_->abandon();
  }
}

bool Connection::is_present(int rank) {
  return segment_.is_present(rank);
}

std::chrono::milliseconds Connection::timeout() {
  // The caller holds the group. Read each time, since the user can change it.
  return group_.lock()->getBackend(at::kCPU)->getBackendOptions()->timeout;
}

void Connection::check_interrupt() {
  // Only the main thread runs Python's signal handlers.
  if (hooks.check_interrupt != nullptr && syscall(SYS_gettid) == pid_) {
    hooks.check_interrupt();
  }
}

} // namespace fused_gather::direct
