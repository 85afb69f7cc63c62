// The calls that a CUDA graph holds. None of our code runs when it is replayed, so Python reports
// each replay, which then counts as one call in the ledgers.
#pragma once

#include "transport/staged/ledger.h"

namespace fused_gather::staged {

class Capture {
 public:
  // Torch captures one graph at a time, on any number of threads.
  static void begin(bool keeps_open_one);
  // Does nothing outside a capture.
  static void add(const std::shared_ptr<Ledger>& ledger, const Ledger::Entry& entry);
  // Nothing if the graph holds no call.
  static std::shared_ptr<Capture> end();

  // Raises as Ledger::note() does.
  void note_replay() const;

 private:
  // All calls on a group, folded into one entry.
  std::unordered_map<std::shared_ptr<Ledger>, Ledger::Entry> entries_;
};

} // namespace fused_gather::staged
