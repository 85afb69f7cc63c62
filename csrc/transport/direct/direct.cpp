#include "transport/direct/direct.h"

#include <ATen/record_function.h>

#include "row_copy/reduce.h"
#include "transport/direct/piece.h"
#include "transport/direct/steps.h"
#include "transport/group_state.h"

namespace fused_gather::direct {
namespace {

// A result this large would not stay in the cache anyway. Streaming it spares reading the output
// before writing it, and fetching slots from a peer's cache, which can be slower than memory.
constexpr int64_t kStreamingBytes = 12 << 20;

// A large call can afford a step of its own, and so allocates nothing until all agree.
template <Call T>
void agree_if_large(Steps<T>& steps) {
  if (steps.plan().layout.max_shard_bytes() > kSlotBytes) {
    steps.agree();
  }
}

at::Tensor execute(Steps<AllGather>& steps, const at::Tensor& input, int rank) {
  agree_if_large(steps);
  const AllGather::Plan& plan = steps.plan();
  const Layout& layout = plan.layout;
  const at::Tensor output = obtain(plan.output, input);
  std::byte* const full = mutable_bytes_of(output);
  const bool streaming = layout.full_bytes() >= kStreamingBytes;
  // A caller's buffer stays as it is until all agree.
  const bool may_write = plan.output.buffer == nullptr || steps.has_agreed();
  // A strided shard goes straight to its place and is sent from there, to need no temporary.
  bool is_placed = may_overlap(input, output);
  if (!is_placed && may_write && !input.is_contiguous()) {
    output.narrow(plan.dim, layout.first_row(rank), layout.shard_rows(rank)).copy_(input);
    is_placed = true;
  }
  const at::Tensor shard = is_placed ? input : input.contiguous();
  const auto keep_own = [&](int64_t step) {
    if (const Piece mine(layout, rank, step, kSlotBytes); !is_placed) {
      mine.write(bytes_of(shard) + mine.begin, full, streaming);
    }
  };
  steps.run(
      kSlotBytes,
      [&](int64_t step, std::byte* outbox) {
        const Piece mine(layout, rank, step, kSlotBytes);
        if (is_placed) {
          mine.read(full, outbox, streaming);
        } else if (mine.begin < mine.end) {
          Copier(streaming).copy(outbox, bytes_of(shard) + mine.begin, mine.end - mine.begin);
        }
      },
      [&](int64_t step) {
        if (may_write) {
          keep_own(step);
        }
      },
      [&](int64_t step) {
        if (!may_write) {
          keep_own(step);
        }
        for (int peer = 0; peer < layout.num_ranks; ++peer) {
          if (peer != rank) {
            Piece(layout, peer, step, kSlotBytes).write(steps.inbox(peer), full, streaming);
          }
        }
      });
  return output;
}

at::Tensor execute(Steps<ReduceScatter>& steps, const at::Tensor& input, int rank) {
  agree_if_large(steps);
  const ReduceScatter::Plan& plan = steps.plan();
  const Layout& layout = plan.layout;
  const at::Tensor output = obtain(plan.output, input);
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

at::Tensor execute(Steps<AllToAll>& steps, const at::Tensor& input, int rank) {
  const AllToAll::Plan& plan = steps.plan();
  const int num_ranks = plan.send.num_ranks;
  // A slot has a lane for each peer.
  const int64_t lane_bytes = kSlotBytes / (num_ranks - 1) & -kSlotAlignBytes;
  const auto lane = [&](int from, int to) { return (to - (to > from)) * lane_bytes; };
  const bool streaming = plan.receive.full_bytes() >= kStreamingBytes;
  const auto piece_for = [&](int peer) {
    return StridedBytes(
        input, plan.scatter_dim, plan.send.first_row(peer), plan.send.shard_rows(peer));
  };

  // Allocated once all agree. The first step can go ahead without it.
  at::Tensor output;
  const auto keep_own = [&, own = piece_for(rank)](int64_t step) {
    const Piece piece(plan.receive, rank, step, lane_bytes);
    std::byte* const full = mutable_bytes_of(output);
    piece.for_each_run(
        streaming, [&](const Copier& copier, int64_t at, int64_t full_at, int64_t bytes) {
          own.read(copier, piece.begin + at, bytes, full + full_at);
        });
  };
  int64_t step = steps.run(
      lane_bytes,
      [&](int64_t step, std::byte* outbox) {
        const Copier copier(streaming);
        for (int peer = 0; peer < num_ranks; ++peer) {
          if (const Piece piece(plan.send, peer, step, lane_bytes); peer != rank) {
            piece_for(peer).read(
                copier, piece.begin, piece.end - piece.begin, outbox + lane(rank, peer));
          }
        }
      },
      [&](int64_t step) {
        if (step > 0) {
          keep_own(step);
        }
      },
      [&](int64_t step) {
        if (step == 0) {
          output = obtain(plan.output, input);
          keep_own(step);
        }
        for (int peer = 0; peer < num_ranks; ++peer) {
          if (peer != rank) {
            Piece(plan.receive, peer, step, lane_bytes)
                .write(steps.inbox(peer) + lane(peer, rank), mutable_bytes_of(output), streaming);
          }
        }
      });
  for (; step * lane_bytes < plan.receive.shard_bytes(rank); ++step) {
    keep_own(step);
  }
  return output;
}

class Direct final : public Transport {
 public:
  explicit Direct(const Group& group) : group_(group) {}

  at::Tensor run(const AllGather& call, bool /*async*/) const override {
    return take_steps(call);
  }
  at::Tensor run(const ReduceScatter& call, bool /*async*/) const override {
    return take_steps(call);
  }
  at::Tensor run(const AllToAll& call, bool /*async*/) const override {
    return take_steps(call);
  }
  bool defers() const override {
    return false;
  }

 private:
  template <Call T>
  at::Tensor take_steps(const T& call) const {
    RECORD_FUNCTION("fused_gather::direct", c10::ArrayRef<const c10::IValue>());
    try {
      Steps steps(group_, *group_.state().connection, call);
      return execute(steps, call.input, group_.member.rank);
    } catch (const ChannelError& error) {
      C10_THROW_ERROR(
          DistBackendError,
          c10::str(
              call.describe(), " failed in group '", group_.name, "': ", error.what(),
              ". The group's collectives will keep failing; destroy it and make a new one."));
    }
  }

  const Group& group_;
};

} // namespace

std::unique_ptr<Transport> connect(const Group& group, bool required) {
  GroupState& state = group.state();
  bool is_new = false;
  state.connected.run([&] {
    state.connection = std::make_shared<Connection>(group);
    is_new = true;
  });
  const Connection& connection = *state.connection;
  if (!connection.refusal().empty()) {
    TORCH_CHECK(
        !required, "FUSED_GATHER_TRANSPORT=direct, but the ranks of group '", group.name,
        "' cannot share memory (", connection.refusal(),
        "); unset it, or set it to auto or staged");
    return nullptr;
  }
  TORCH_CHECK(
      connection.pid() == getpid(), "group '", group.name, "' belongs to process ",
      connection.pid(), ", not to its forked child; run collectives in the parent");
  if (is_new && hooks.watch_group != nullptr) {
    hooks.watch_group(group.name, group.operator->(), /*is_on_gpu=*/false);
  }
  return std::make_unique<Direct>(group);
}

} // namespace fused_gather::direct
