#include "transport/staged/ledger.h"

#include <unistd.h>

#include <sstream>

#include "transport/group_state.h"
#include "transport/settings.h"

namespace fused_gather::staged {
namespace {

// A counter's low bits count the ranks. Above them lies the sum of their hashes, whose own low bits
// hash the batch's last turn. The rest is room for that sum's carries.
constexpr int kRankBits = 15;
constexpr int kTurnBits = 6;
constexpr uint64_t kHashMask = (uint64_t{1} << 33) - 1;
constexpr size_t kMostTexts = 4096;

bool counts_collectives(c10d::Backend* backend) {
  try {
    return backend != nullptr && (backend->getSequenceNumberForGroup(), true);
  } catch (const c10::Error&) {
    return false;
  }
}

} // namespace

Ledger::Ledger(const Group& group, at::DeviceType device, std::string prefix)
    : group_name_(group.name),
      member_(group.member),
      prefix_(std::move(prefix)),
      graphs_key_(group.state().key_prefix + "graphs"),
      store_(group->getStore()),
      backend_(group.backend(device).get()),
      process_(getpid()),
      has_graphs_(group.state().has_graphs),
      is_on_(
          !prefix_.empty() && member_.num_ranks >> kRankBits == 0 && counts_collectives(backend_)) {
}

std::string Ledger::key(int64_t batch, int rank) const {
  return prefix_ + std::to_string(batch) + (rank < 0 ? "" : "/" + std::to_string(rank));
}

bool Ledger::is_complete(int64_t total) const {
  return total % (1 << kRankBits) == member_.num_ranks;
}

void Ledger::note(const Entry& entry) {
  const std::lock_guard lock(mutex_);
  if (is_on_) {
    add(entry);
  }
}

void Ledger::add(const Entry& entry) {
  const uint64_t turn = Digest::of(backend_->getSequenceNumberForGroup(), entry.form);
  notes_.push_back({turn, entry.claim, entry.text});
  std::string error;
  is_in_first_calls_ &= ++num_calls_ <= kFirstCalls + std::min(num_preludes_, kFirstPreludes);
  if (is_in_first_calls_) {
    Batch batch = post();
    error = compare(batch, /*may_wait=*/true, /*has_sent=*/false);
  } else if (notes_.size() == kDelayCalls) {
    error = compare(last_, /*may_wait=*/true, /*has_sent=*/true);
  } else if (notes_.size() == kBatchCalls) {
    const int64_t before = last_.index;
    last_ = post();
    // Each rank has read a counter before it adds to the next.
    if (before >= 0 && is_complete(last_.total)) {
      store_->deleteKey(key(before));
    }
    if (texts_.size() > kMostTexts) {
      texts_.clear();
    }
  }
  TORCH_CHECK_VALUE(error.empty(), error);
}

Ledger::Batch Ledger::post() {
  Batch batch{num_batches_++, num_calls_ - std::ssize(notes_), std::exchange(notes_, {})};
  uint64_t shared = 0, balance = 0;
  for (const Note& note : batch.notes) {
    shared = Digest::of(shared, note.claim.digest);
    balance += note.claim.balance;
  }
  // All digests are odd, so their lowest bit tells nothing.
  const uint64_t turn = batch.notes.empty() ? 0 : batch.notes.back().turn >> 1;
  const uint64_t alike = (shared >> 1 << kTurnBits) + turn % (1 << kTurnBits);
  const uint64_t weight = member_.rank == 0 ? 1 - member_.num_ranks : 1;
  const uint64_t hash = (weight * alike + (balance << kTurnBits)) & kHashMask;
  batch.total = store_->add(key(batch.index), static_cast<int64_t>(hash << kRankBits) + 1);
  return batch;
}

void Ledger::publish(const Batch& batch) {
  std::string text;
  for (const auto& [turn, claim, about] : batch.notes) {
    text += c10::str(
        turn, " ", claim.digest, " ", claim.balance, " ", about->call, "\n", about->remedy, "\n");
  }
  store_->set(key(batch.index, member_.rank), text);
}

std::string Ledger::compare(Batch& batch, bool may_wait, bool has_sent) {
  if (batch.index < 0) {
    return "";
  }
  if (overdue_ && is_complete(store_->add(key(*overdue_), 0))) {
    overdue_.reset();
  }
  const auto have_all_come = [&] {
    return is_complete(batch.total) || is_complete(batch.total = store_->add(key(batch.index), 0));
  };
  // An eager rank need not wait for a peer that has compiled such calls into torch's own.
  int polls = 0;
  const auto is_in_vain = [&] {
    return ++polls % 16 == 0 && !has_graphs_ && store_->check({graphs_key_});
  };
  wait_for_peers([&] { return have_all_come() || !may_wait || overdue_ || is_in_vain(); });
  if (!is_complete(batch.total)) {
    publish(batch); // the last rank to come will compare
    overdue_ = overdue_.value_or(batch.index);
    // A peer whose graphs do not note torch's own collectives never comes.
    is_on_ = batch.index - *overdue_ < kFirstCalls;
    return "";
  }
  const uint64_t sum = batch.total >> kRankBits & kHashMask;
  if (sum == 0) {
    return "";
  }
  std::string error;
  if (sum % (1 << kTurnBits) == 0) {
    publish(batch);
    error = find_misfit(batch, has_sent);
  }
  // Otherwise the ranks have noted different calls, and would go on to.
  is_on_ = !error.empty();
  return error;
}

std::string Ledger::find_misfit(const Batch& batch, bool has_sent) {
  std::vector<std::string> keys;
  for (int rank = 0; rank < member_.num_ranks; ++rank) {
    keys.push_back(key(batch.index, rank));
  }
  if (!wait_for_peers([&] { return store_->check(keys); })) {
    return "";
  }
  std::vector<std::istringstream> lists;
  for (const std::string& each : keys) {
    lists.emplace_back(store_->get_to_str(each));
  }
  std::vector<Claim> claims(member_.num_ranks);
  std::vector<Report> reports(member_.num_ranks);
  for (int64_t number = batch.first_call + 1; const Note& own : batch.notes) {
    for (int rank = 0; rank < member_.num_ranks; ++rank) {
      uint64_t turn = 0;
      std::string call, remedy;
      lists[rank] >> turn >> claims[rank].digest >> claims[rank].balance >> std::ws;
      if (!std::getline(std::getline(lists[rank], call), remedy) || turn != own.turn) {
        return "";
      }
      reports[rank] = {to_text(call), to_text(remedy)};
    }
    if (!claims_fit(member_.num_ranks, [&](int rank) { return claims[rank]; })) {
      return describe_mismatch(
          group_name_, reports, has_sent ? std::optional(number) : std::nullopt);
    }
    ++number;
  }
  return "";
}

std::string Ledger::close() noexcept {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(is_on_, false) || is_in_first_calls_ || getpid() != process_) {
    return "";
  }
  try {
    // Rank 0 may serve the store, so it alone stays for the others. The last of them compares too.
    const bool may_wait = member_.rank == 0;
    publish({num_batches_, 0, notes_});
    const bool is_due = notes_.size() < kDelayCalls;
    const std::string error = is_due ? compare(last_, may_wait, /*has_sent=*/true) : "";
    last_ = post();
    return error.empty() ? compare(last_, may_wait, /*has_sent=*/true) : error;
  } catch (const std::exception&) { // the store has ended
    return "";
  }
}

} // namespace fused_gather::staged
