#include "agreement.h"

#include <sstream>

namespace fused_gather {

Report to_report(const std::string& text) {
  Report report{};
  text.copy(report.data(), report.size() - 1);
  return report;
}

Proposal::Proposal(const Call& call, int rank, int num_ranks) : call_(call) {
  try {
    plan_ = call.plan(rank, num_ranks);
    digest_ = call.digest(*plan_);
  } catch (const c10::ValueError& error) {
    problem_ = error.msg();
  }
}

Report Proposal::report() const {
  return to_report(call_.describe() + (is_valid() ? "" : "\n    error: " + problem_));
}

void raise_mismatch(const std::string& group_name, const std::vector<Report>& reports) {
  std::ostringstream text;
  text << "the ranks of group '" << group_name << "' cannot run this collective:\n";
  bool all_valid = true;
  for (size_t first = 0, last = 0; first < reports.size(); first = ++last) {
    while (last + 1 < reports.size() && reports[last + 1] == reports[first]) {
      ++last;
    }
    const std::string_view report = reports[first].data();
    all_valid &= report.find('\n') == std::string_view::npos;
    text << "  "
         << (first == last ? c10::str("rank ", first) : c10::str("ranks ", first, "-", last))
         << ": " << report << '\n';
  }
  if (all_valid) {
    text << "All ranks must pass the same dtype, dim, full size and other dims. For any length per "
            "rank use gather_ragged. If DTensor.from_local guessed the size, as in a default "
            "tensor-parallel plan, pass use_local_output=False or call "
            "fused_gather.enable(exchange_sizes=True).\n";
  }
  text << "No data was changed, and the group can still be used.";
  C10_THROW_ERROR(ValueError, text.str());
}

} // namespace fused_gather
