#include "transport/group_state.h"

#include <pthread.h>

#include <unordered_map>

#include "transport/direct/connection.h"
#include "transport/staged/ledger.h"

namespace fused_gather {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, std::shared_ptr<GroupState>> states;
};

Registry& registry() {
  // Never destroyed: groups may outlive static destructors.
  static Registry* const instance = [] {
    pthread_atfork(
        [] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
        [] {
          for (const auto& [group, state] : registry().states) {
            if (state->connection) {
              state->connection->forget_memory();
            }
          }
          registry().mutex.unlock();
        });
    return new Registry;
  }();
  return *instance;
}

} // namespace

std::shared_ptr<GroupState> GroupState::of(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  // Destroyed after the lock is released: a group's destructor may wait for Python's lock.
  std::vector<std::shared_ptr<GroupState>> ended;
  const std::lock_guard lock(registry().mutex);
  auto& states = registry().states;
  if (const auto found = states.find(group.get()); found != states.end()) {
    return found->second;
  }
  for (auto entry = states.begin(); entry != states.end();) {
    if (entry->second->group.expired()) {
      ended.push_back(std::move(entry->second));
      entry = states.erase(entry);
    } else {
      ++entry;
    }
  }
  return states[group.get()] =
             std::shared_ptr<GroupState>(new GroupState{c10::weak_intrusive_ptr(group)});
}

std::string GroupState::close_ledgers(const void* group) {
  std::shared_ptr<GroupState> state;
  {
    const std::lock_guard lock(registry().mutex);
    if (const auto found = registry().states.find(group); found != registry().states.end()) {
      state = found->second;
    }
  }
  std::string error;
  for (size_t i = 0; state && i < state->ledgers.size(); ++i) {
    error += state->ledgers[i] ? state->ledgers[i]->close() : "";
  }
  return error;
}

void GroupState::release(const void* group) {
  const std::lock_guard lock(registry().mutex);
  registry().states.erase(group);
}

} // namespace fused_gather
