#include "transport/staged/pending.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>

#include "transport/gil.h"

namespace fused_gather::staged {
namespace {

class PendingCopy : public c10d::Work {
 public:
  PendingCopy(Works works, std::vector<at::Tensor> buffers, std::function<void()> copy)
      : works_(std::move(works)), buffers_(std::move(buffers)), copy_(std::move(copy)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    without_gil([this] { std::call_once(done_, [this] { finish(); }); });
    return true;
  }

 private:
  void finish() {
    wait_all(works_);
    if (!copy_) {
      return;
    }
    copy_();
    for (const at::Tensor& buffer : buffers_) {
      // The waiter's stream need not be the one that allocated the buffer.
      if (buffer.is_cuda() && buffer.numel() > 0) {
        const c10::impl::VirtualGuardImpl device(at::kCUDA);
        device.recordDataPtrOnStream(
            buffer.storage().data_ptr(), device.getStream(buffer.device()));
      }
    }
  }

  Works works_;
  std::vector<at::Tensor> buffers_;
  std::function<void()> copy_;
  std::once_flag done_;
};

} // namespace

void wait_all(const Works& works) {
  for (const Work& work : works) {
    if (work) {
      work->wait();
    }
  }
}

void finish_on_wait(
    const at::Tensor& output,
    Works works,
    std::vector<at::Tensor> buffers,
    std::function<void()> copy) {
  c10d::register_work(
      output,
      c10::make_intrusive<PendingCopy>(std::move(works), std::move(buffers), std::move(copy)));
}

} // namespace fused_gather::staged
