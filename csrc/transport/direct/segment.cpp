#include "transport/direct/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace fused_gather::direct {
namespace {

void check(bool succeeded, const char* what) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), what);
  }
}

std::string name_of(const Segment::Address& address) {
  return "fused_gather-" + std::to_string(address.token[0]) + "-" +
         std::to_string(address.token[1]);
}

// Presence is a POSIX lock on one byte. The kernel drops it however the process ends, and a
// forked child does not inherit it, so a data loader cannot keep a dead rank looking alive.
struct flock lock_of(int rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

} // namespace

void Segment::close() {
  if (memory_ != nullptr) {
    munmap(memory_, bytes_);
  }
  forget();
}

void Segment::forget() {
  if (fd_ >= 0) {
    ::close(fd_);
  }
  fd_ = -1;
  memory_ = nullptr;
}

Segment::Address Segment::create(size_t bytes) {
  Address address{getpid(), -1, {}};
  check(getrandom(address.token, sizeof(address.token), 0) > 0, "cannot draw a name");
  fd_ = address.fd = memfd_create(name_of(address).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  check(fd_ >= 0 && fchmod(fd_, S_IRUSR | S_IWUSR) == 0, "cannot create shared memory");
  // Reserved and sealed now, so that no later access can end in SIGBUS.
  do {
    errno = posix_fallocate(fd_, 0, static_cast<off_t>(bytes));
  } while (errno == EINTR);
  check(errno == 0, "no room for shared memory");
  check(fcntl(fd_, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0, "cannot seal shared memory");
  return address;
}

void Segment::open(const Address& address) {
  constexpr const char* kFailure = "cannot reach rank 0's memory from this host or container";
  const std::string path =
      "/proc/" + std::to_string(address.pid) + "/fd/" + std::to_string(address.fd);
  // Read the link first: elsewhere this path is some other process's file, not to be opened.
  char target[128] = {};
  check(readlink(path.c_str(), target, sizeof(target) - 1) > 0, kFailure);
  errno = ENOENT;
  check(std::string(target).find("memfd:" + name_of(address)) != std::string::npos, kFailure);
  fd_ = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  check(fd_ >= 0, kFailure);
}

void Segment::join(int rank, size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
  check(memory != MAP_FAILED, "cannot map shared memory");
  memory_ = memory;
  bytes_ = bytes;
  check(madvise(memory, bytes, MADV_DONTFORK) == 0, "cannot keep shared memory from children");
  struct flock lock = lock_of(rank);
  check(fcntl(fd_, F_SETLK, &lock) == 0, "cannot lock shared memory");
}

bool Segment::is_present(int rank) const {
  struct flock lock = lock_of(rank);
  return fcntl(fd_, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

} // namespace fused_gather::direct
