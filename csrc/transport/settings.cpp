#include "transport/settings.h"

#include <cstdlib>
#include <thread>

#include "transport/group_state.h"

namespace fused_gather {
namespace {

std::string_view environment(const char* name, std::string_view fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

// Returns what the store holds under the key, which is `text` unless another rank came first.
std::string offer(c10d::Store& store, const std::string& key, const std::string& text) {
  const std::vector<uint8_t> held =
      store.compareSet(key, std::vector<uint8_t>(), std::vector<uint8_t>(text.begin(), text.end()));
  return {held.begin(), held.end()};
}

// Two ranks that differ never both get past this: the later one sees the other's offer. To let the
// earlier one hear too, it waits for its peers, but not for long. A peer that runs an exported
// graph of torch's own collectives never comes. Returns a prefix for keys that is the group's own.
std::string compare(const Group& group, const char* variable, std::string_view value, bool is_on) {
  const auto store = group->getStore();
  const int num_ranks = group.member.num_ranks;
  if (!store || num_ranks == 1) {
    return "";
  }
  // A store may outlive its group and serve another of the same name, so count the rounds.
  const std::string tickets = c10::str("fused_gather/", variable, "/", num_ranks);
  const std::string round = c10::str(tickets, "/", (store->add(tickets, 1) - 1) / num_ranks, "/");

  const std::string mine = c10::str("rank ", group.member.rank, " has ", variable, "=", value);
  const std::string our_side = offer(*store, round + (is_on ? "on" : "off"), mine);
  if (store->add(round + "offers", 1) < num_ranks) {
    wait_for_peers([&] { return store->add(round + "offers", 0) >= num_ranks; });
  }
  if (const std::string key = round + (is_on ? "off" : "on"); store->check({key})) {
    const std::string other_side = offer(*store, key, mine);
    C10_THROW_ERROR(
        ValueError, c10::str(
                        "the ranks of group '", group.name,
                        "' have different settings: ", std::min(our_side, other_side), ", but ",
                        std::max(our_side, other_side), "; set it alike on all ranks"));
  }
  return round;
}

} // namespace

bool wait_for_peers(c10::function_ref<bool()> have_come) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  for (auto pause = 50us; !have_come(); pause = std::min<decltype(pause)>(2 * pause, 20ms)) {
    if (std::chrono::steady_clock::now() > deadline) {
      return false;
    }
    std::this_thread::sleep_for(pause);
  }
  return true;
}

std::string_view transport_setting() {
  const auto value = environment("FUSED_GATHER_TRANSPORT", "auto");
  TORCH_CHECK_VALUE(
      value == "auto" || value == "staged" || value == "direct", "FUSED_GATHER_TRANSPORT is '",
      value, "'; use auto, staged or direct");
  return value;
}

bool check_setting() {
  const auto value = environment("FUSED_GATHER_CHECK", "0");
  TORCH_CHECK_VALUE(
      value == "0" || value == "1", "FUSED_GATHER_CHECK is '", value, "'; use 0 or 1");
  return value == "1";
}

void compare_transport_setting(const Group& group, at::DeviceType device) {
  // Only gloo's ranks ever look for shared memory.
  if (device == at::kCPU) {
    group.state().transport_compared.run([&] {
      if (group.backend_name(device) == "gloo") {
        const std::string_view value = transport_setting();
        compare(group, "FUSED_GATHER_TRANSPORT", value, value == "staged");
      }
    });
  }
}

void compare_check_setting(const Group& group, at::DeviceType device) {
  group.state().check_compared.run([&] {
    if (!group.is_fake(device)) {
      group.state().key_prefix =
          compare(group, "FUSED_GATHER_CHECK", check_setting() ? "1" : "0", check_setting());
    }
  });
}

} // namespace fused_gather
