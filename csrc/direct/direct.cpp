#include "direct/direct.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include "agreement.h"
#include "direct/copier.h"
#include "direct/reduce.h"
#include "row_copy/row_copy.h"

namespace fused_gather::direct {
namespace {

// A gather this large would not stay in the cache anyway. Streaming it spares reading the output
// before writing it, and fetching slots from a peer's cache, which can be slower than memory.
constexpr int64_t kStreamingBytes = 12 << 20;

// The bytes of one rank's shard that travel in one step.
struct Piece {
  const Layout& layout;
  int rank;
  int64_t begin;
  int64_t end;

  Piece(const Layout& layout, int rank, int64_t step, int64_t step_bytes)
      : layout(layout),
        rank(rank),
        begin(std::min(step * step_bytes, layout.shard_bytes(rank))),
        end(std::min(begin + step_bytes, layout.shard_bytes(rank))) {}

  // Calls visit(copier, piece_offset, full_offset, bytes) for each run, on torch's threads.
  template <typename Visit>
  void for_each_run(bool streaming, Visit visit) const {
    at::parallel_for(begin, end, kCpuGrainBytes, [&](int64_t from, int64_t to) {
      const Copier copier(streaming);
      layout.for_each_run(rank, from, to, [&](int64_t shard_at, int64_t full_at, int64_t bytes) {
        visit(copier, shard_at - begin, full_at, bytes);
      });
    });
  }
  void read(const std::byte* full, std::byte* piece, bool streaming) const {
    for_each_run(streaming, [=](const Copier& copier, int64_t at, int64_t full_at, int64_t bytes) {
      copier.copy(piece + at, full + full_at, bytes);
    });
  }
  void write(const std::byte* piece, std::byte* full, bool streaming) const {
    for_each_run(streaming, [=](const Copier& copier, int64_t at, int64_t full_at, int64_t bytes) {
      copier.copy(full + full_at, piece + at, bytes);
    });
  }
};

// One call's steps. The first carries the call's digest, beside the data if there is little.
class Steps {
 public:
  Steps(const Group& group, Connection& connection, const Call& call)
      : group_(group),
        proposal_(call, group->getRank(), group->getSize()),
        session_(connection),
        channel_(session_.channel()) {
    channel_.outbox().digest = proposal_.digest();
    // A large call can afford a step of its own, and so allocates nothing until all agree.
    if (!proposal_.is_valid() || plan().layout.max_shard_bytes() > kSlotBytes) {
      channel_.post();
      await();
    }
  }

  const Plan& plan() const {
    return proposal_.plan();
  }

  // Runs send(step, outbox), meanwhile(step) and receive(step) until every shard is through.
  template <typename Send, typename Meanwhile, typename Receive>
  void run(int64_t step_bytes, Send send, Meanwhile meanwhile, Receive receive) {
    const int64_t count =
        std::max<int64_t>(1, ceil_div(plan().layout.max_shard_bytes(), step_bytes));
    for (int64_t step = 0; step < count; ++step) {
      send(step, channel_.outbox().data);
      channel_.post();
      meanwhile(step);
      await();
      receive(step);
    }
    session_.finish();
  }

  const std::byte* inbox(int rank) const {
    return channel_.inbox(rank).data;
  }

 private:
  void await() {
    channel_.await();
    for (int rank = 0; !agreed_ && rank < group_->getSize(); ++rank) {
      if (!proposal_.agrees_with(channel_.inbox(rank).digest)) {
        report_mismatch();
      }
    }
    agreed_ = true;
  }

  // Every rank saw the same digests, so every rank takes this one further step.
  [[noreturn]] void report_mismatch() {
    std::memcpy(channel_.outbox().data, proposal_.report().data(), sizeof(Report));
    channel_.post();
    channel_.await();
    std::vector<Report> reports(group_->getSize());
    for (int rank = 0; rank < group_->getSize(); ++rank) {
      std::memcpy(reports[rank].data(), inbox(rank), sizeof(Report));
    }
    session_.finish();
    raise_mismatch(group_->getGroupName(), reports);
  }

  const Group& group_;
  const Proposal proposal_;
  Connection::Session session_;
  Channel& channel_;
  bool agreed_ = false;
};

at::Tensor gather(Steps& steps, const at::Tensor& shard, int rank) {
  const Plan& plan = steps.plan();
  const Layout& layout = plan.layout;
  const at::Tensor output = allocate(plan.output_shape, shard.options());
  std::byte* const full = mutable_bytes_of(output);
  const bool streaming = layout.full_bytes() >= kStreamingBytes;
  // A strided shard goes straight to its place and is sent from there, to need no temporary.
  const bool strided = !shard.is_contiguous();
  if (strided) {
    output.narrow(plan.dim, layout.first_row(rank), layout.shard_rows(rank)).copy_(shard);
  }
  steps.run(
      kSlotBytes,
      [&](int64_t step, std::byte* outbox) {
        const Piece mine(layout, rank, step, kSlotBytes);
        if (strided) {
          mine.read(full, outbox, streaming);
        } else if (mine.begin < mine.end) {
          Copier(streaming).copy(outbox, bytes_of(shard) + mine.begin, mine.end - mine.begin);
        }
      },
      [&](int64_t step) {
        if (const Piece mine(layout, rank, step, kSlotBytes); !strided) {
          mine.write(bytes_of(shard) + mine.begin, full, streaming);
        }
      },
      [&](int64_t step) {
        for (int peer = 0; peer < layout.num_ranks; ++peer) {
          if (peer != rank) {
            Piece(layout, peer, step, kSlotBytes).write(steps.inbox(peer), full, streaming);
          }
        }
      });
  return output;
}

at::Tensor scatter(Steps& steps, const at::Tensor& input, int rank) {
  const Plan& plan = steps.plan();
  const Layout& layout = plan.layout;
  const at::Tensor output = allocate(plan.output_shape, input.options());
  const at::Tensor contiguous = input.contiguous();
  const std::byte* const full = bytes_of(contiguous);
  // A slot has a lane for each rank that receives anything.
  int64_t lanes = 0;
  int64_t my_lane = 0;
  for (int peer = 0; peer < layout.num_ranks; ++peer) {
    my_lane = peer == rank ? lanes : my_lane;
    lanes += layout.shard_rows(peer) > 0;
  }
  const int64_t lane_bytes = kSlotBytes / std::max<int64_t>(lanes, 1) & -kSlotAlignBytes;
  std::vector<const std::byte*> terms(layout.num_ranks);
  steps.run(
      lane_bytes,
      [&](int64_t step, std::byte* lane) {
        for (int peer = 0; peer < layout.num_ranks; ++peer) {
          Piece(layout, peer, step, lane_bytes).read(full, lane, /*streaming=*/false);
          lane += layout.shard_rows(peer) > 0 ? lane_bytes : 0;
        }
      },
      [](int64_t) {},
      [&](int64_t step) {
        const Piece mine(layout, rank, step, lane_bytes);
        for (int peer = 0; peer < layout.num_ranks; ++peer) {
          terms[peer] = steps.inbox(peer) + my_lane * lane_bytes;
        }
        reduce(
            plan.reduction, input.scalar_type(), terms, mutable_bytes_of(output) + mine.begin,
            mine.end - mine.begin);
      });
  return output;
}

} // namespace

at::Tensor run(const Group& group, Connection& connection, const Call& call) {
  RECORD_FUNCTION("fused_gather::direct", c10::ArrayRef<const c10::IValue>());
  try {
    Steps steps(group, connection, call);
    return call.kind == Kind::kGather ? gather(steps, call.input, group->getRank())
                                      : scatter(steps, call.input, group->getRank());
  } catch (const ChannelError& error) {
    C10_THROW_ERROR(
        DistBackendError,
        c10::str(
            call.describe(), " failed in group '", group->getGroupName(), "': ", error.what(),
            ". The group's collectives will keep failing; destroy it and make a new one."));
  }
}

} // namespace fused_gather::direct
