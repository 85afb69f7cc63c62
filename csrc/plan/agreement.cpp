#include "plan/agreement.h"

#include <sstream>

namespace fused_gather {

Text to_text(std::string_view text) {
  Text result{};
  text.copy(result.data(), result.size() - 1);
  return result;
}

std::string describe_mismatch(
    std::string_view group_name,
    const std::vector<Report>& reports,
    std::optional<int64_t> sent_as) {
  std::ostringstream text;
  text << "the ranks of group '" << group_name << "' "
       << (sent_as ? c10::str("disagreed on their call number ", *sent_as)
                   : "cannot run this collective")
       << ":\n";
  for (size_t first = 0, last = 0; first < reports.size(); first = ++last) {
    while (last + 1 < reports.size() && reports[last + 1].call == reports[first].call) {
      ++last;
    }
    text << "  "
         << (first == last ? c10::str("rank ", first) : c10::str("ranks ", first, "-", last))
         << ": " << reports[first].call.data() << '\n';
  }
  // An invalid call has no remedy here: its error has its own.
  if (std::ranges::all_of(reports, [](const Report& each) { return each.remedy[0] != '\0'; })) {
    text << reports[0].remedy.data() << '\n';
  }
  text
      << (sent_as ? "Its result, and all that came of it, may be wrong."
                  : "No data was changed, and the group can still be used.");
  return text.str();
}

void raise_mismatch(std::string_view group_name, const std::vector<Report>& reports) {
  C10_THROW_ERROR(ValueError, describe_mismatch(group_name, reports, std::nullopt));
}

} // namespace fused_gather
