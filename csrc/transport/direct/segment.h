// Memory shared by the processes of one user on one host, and which of them are still there.
//
// It is a memfd: no file system holds it, so nothing can outlive its processes and the size of
// /dev/shm does not matter. Peers open it through the creator's /proc entry.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fused_gather::direct {

class Segment {
 public:
  struct Address {
    int32_t pid;
    int32_t fd;
    // Random, so that a process of the same number on another host cannot match.
    uint64_t token[2];
  };

  Segment() = default;
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() {
    close();
  }

  // These throw std::system_error.
  Address create(size_t bytes);
  void open(const Address& address);
  void join(int rank, size_t bytes);

  void* memory() const {
    return memory_;
  }
  // Whether another process has joined as `rank`, and has neither exited nor left.
  bool is_present(int rank) const;
  void close();
  // Lets go in a forked child, which has the descriptor but not the mapping.
  void forget();

 private:
  int fd_ = -1;
  void* memory_ = nullptr;
  size_t bytes_ = 0;
};

} // namespace fused_gather::direct
