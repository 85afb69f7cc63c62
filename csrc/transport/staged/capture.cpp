#include "transport/staged/capture.h"

namespace fused_gather::staged {
namespace {

std::mutex capture_mutex;
std::shared_ptr<Capture> open_capture;

} // namespace

void Capture::begin(bool keeps_open_one) {
  const std::lock_guard lock(capture_mutex);
  if (!open_capture || !keeps_open_one) {
    open_capture = std::make_shared<Capture>();
  }
}

void Capture::add(const std::shared_ptr<Ledger>& ledger, const Ledger::Entry& entry) {
  const std::lock_guard lock(capture_mutex);
  if (!open_capture) {
    return;
  }
  auto& [form, claim, text] = open_capture->entries_[ledger];
  form = Digest::of(form, entry.form);
  claim = {Digest::of(claim.digest, entry.claim.digest), claim.balance + entry.claim.balance};
  const std::string calls = text ? text->call : "a replay of a CUDA graph that holds";
  if (calls.size() < sizeof(Text) && calls.find(entry.text->call + ")") == std::string::npos) {
    text = std::make_shared<const Ledger::Description>(
        Ledger::Description{calls + " (" + entry.text->call + ")", entry.text->remedy});
  }
}

std::shared_ptr<Capture> Capture::end() {
  const std::lock_guard lock(capture_mutex);
  const auto capture = std::exchange(open_capture, nullptr);
  return capture && !capture->entries_.empty() ? capture : nullptr;
}

void Capture::note_replay() const {
  for (const auto& [ledger, entry] : entries_) {
    ledger->note(entry);
  }
}

} // namespace fused_gather::staged
