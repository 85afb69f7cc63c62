// The environment variables. Every rank of a group must set them alike.
#pragma once

#include <c10/util/Exception.h>

#include <cstdlib>
#include <string_view>

namespace fused_gather {

inline std::string_view environment(const char* name, std::string_view fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

inline std::string_view transport_setting() {
  const auto value = environment("FUSED_GATHER_TRANSPORT", "auto");
  TORCH_CHECK_VALUE(
      value == "auto" || value == "staged" || value == "direct", "FUSED_GATHER_TRANSPORT is '",
      value, "'; use auto, staged or direct");
  return value;
}

inline bool check_setting() {
  const auto value = environment("FUSED_GATHER_CHECK", "0");
  TORCH_CHECK_VALUE(
      value == "0" || value == "1", "FUSED_GATHER_CHECK is '", value, "'; use 0 or 1");
  return value == "1";
}

} // namespace fused_gather
