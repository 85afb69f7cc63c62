// The direct transport's protocol, with threads for ranks so that ThreadSanitizer sees it all.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "transport/direct/channel.h"

using namespace fused_gather::direct;
using namespace std::chrono_literals;

namespace {

constexpr int kRanks = 4;
constexpr int kSteps = 5000;

struct Threads : Surroundings {
  std::atomic<bool> gone[kRanks] = {};

  bool is_present(int rank) override {
    return !gone[rank];
  }
  std::chrono::milliseconds timeout() override {
    return 60s;
  }
  void check_interrupt() override {}
};

void require(bool condition, const char* what) {
  if (!condition) {
    std::fprintf(stderr, "%s\n", what);
    std::_Exit(1);
  }
}

void run_rank(void* memory, int rank, Threads& threads) {
  Channel channel(memory, rank, kRanks, threads);
  std::mt19937 common(0);
  std::mt19937 own(1 + rank);
  const auto dawdle = [&] {
    if (own() % 40 == 0) { // long enough for the peers to go to sleep
      std::this_thread::sleep_for(own() % 1000 * 1us);
    }
  };
  const auto fill = [](int step, int sender) { return static_cast<std::byte>(step * 7 + sender); };

  for (int step = 0; step < kSteps; ++step) {
    const size_t bytes = step % 500 == 0 ? kSlotBytes : common() % 300;
    dawdle();
    channel.outbox().claim.digest = step;
    std::fill_n(channel.outbox().data, bytes, fill(step, rank));
    channel.post();
    channel.await();
    dawdle();
    for (int peer = 0; peer < kRanks; ++peer) {
      const Channel::Slot& slot = channel.inbox(peer);
      require(slot.claim.digest == static_cast<uint64_t>(step), "stale digest");
      require(
          std::count(slot.data, slot.data + bytes, fill(step, peer)) == static_cast<long>(bytes),
          "stale data");
    }
  }

  if (rank == 2) {
    // Once every peer is through its last good step, which a failure would cut short.
    channel.post();
    channel.await();
    threads.gone[rank] = true;
    return;
  }
  try {
    for (int step = 0; step < 2; ++step) {
      channel.post();
      channel.await();
    }
    require(false, "a step succeeded without rank 2");
  } catch (const ChannelError& error) {
    require(std::strstr(error.what(), "rank 2 of 4 died") != nullptr, error.what());
  }
}

} // namespace

int main() {
  const size_t bytes = (Channel::memory_bytes(kRanks) + 4095) / 4096 * 4096;
  void* memory = std::memset(std::aligned_alloc(4096, bytes), 0, bytes);
  Threads threads;
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back(run_rank, memory, rank, std::ref(threads));
  }
  for (std::thread& rank : ranks) {
    rank.join();
  }
  std::free(memory);
  std::printf("%d steps\n", kSteps);
}
