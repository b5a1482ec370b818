#pragma once

// Views of objects as the little-endian bytes that hashes and stored formats specify.

#include <bit>
#include <ranges>
#include <span>
#include <type_traits>

#include "absl/strings/string_view.h"

namespace caravan {

static_assert(std::endian::native == std::endian::little);

template <typename T>
  requires std::has_unique_object_representations_v<T>
absl::string_view ViewObjectBytes(const T& object) {
  return {reinterpret_cast<const char*>(&object), sizeof(T)};
}

absl::string_view ViewArrayBytes(const std::ranges::contiguous_range auto& elements) {
  return {reinterpret_cast<const char*>(std::ranges::data(elements)),
          std::span(elements).size_bytes()};
}

}  // namespace caravan
