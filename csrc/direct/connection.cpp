#include "direct/connection.h"

#include <pthread.h>
#include <sys/syscall.h>

#include <system_error>
#include <unordered_map>
#include <unordered_set>

#include "agreement.h"

namespace fused_gather::direct {

struct Connection::Registry {
  std::mutex mutex;
  std::unordered_map<const void*, std::shared_ptr<Connection>> connections;
};

Connection::Registry& Connection::registry() {
  // Never destroyed: groups may outlive static destructors.
  static Registry* const instance = [] {
    pthread_atfork(
        [] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
        [] {
          for (auto& [group, connection] : registry().connections) {
            connection->segment_.forget();
          }
          registry().mutex.unlock();
        });
    return new Registry;
  }();
  return *instance;
}

std::shared_ptr<Connection> Connection::of(const Group& group, bool required) {
  std::shared_ptr<Connection> connection;
  bool is_new = false;
  {
    const std::lock_guard lock(registry().mutex);
    auto& entry = registry().connections[group.get()];
    is_new = entry == nullptr;
    if (is_new) {
      entry = std::make_shared<Connection>(group);
    }
    connection = entry;
  }
  TORCH_CHECK(
      connection->pid_ == getpid(), "group '", group->getGroupName(), "' belongs to process ",
      connection->pid_, ", not to its forked child; run collectives in the parent");
  if (is_new && hooks.watch_group != nullptr) {
    hooks.watch_group(group->getGroupName(), group.get());
  }

  const std::lock_guard lock(connection->mutex_);
  if (!connection->refusal_) {
    connection->refusal_ = connection->rendezvous(group);
  }
  if (connection->channel_) {
    return connection;
  }
  TORCH_CHECK(
      !required, "FUSED_GATHER_TRANSPORT=direct, but the ranks of group '", group->getGroupName(),
      "' cannot share memory (", *connection->refusal_, "); unset it, or set it to auto or staged");
  return nullptr;
}

void Connection::release(const void* group) {
  const std::lock_guard lock(registry().mutex);
  registry().connections.erase(group);
}

std::string Connection::rendezvous(const Group& group) {
  if (const std::string backend = backend_name(group, at::kCPU); backend != "gloo") {
    return "its CPU backend is '" + backend + "', not gloo";
  }
  const int rank = group->getRank();
  const size_t bytes = Channel::memory_bytes(group->getSize());

  struct Outcome {
    pid_t pid;
    Report problem;
  } mine{pid_, {}};
  const auto attempt = [&mine](auto step) {
    try {
      step();
    } catch (const std::system_error& error) {
      mine.problem = to_report(error.what());
    }
  };

  Segment::Address address{};
  if (rank == 0) {
    attempt([&] { address = segment_.create(bytes); });
  }
  address = exchange(group, address)[0];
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
  for (const Outcome& outcome : exchange(group, mine)) {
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
  channel_.emplace(segment_.memory(), rank, group->getSize(), *this);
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
