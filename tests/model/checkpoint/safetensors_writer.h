#pragma once

#include <cstdint>
#include <string>

namespace caravan {

inline std::string MakeSafetensorsFile(const std::string& header, const std::string& data) {
  const uint64_t header_size = header.size();
  return std::string(reinterpret_cast<const char*>(&header_size), sizeof(header_size)) + header +
         data;
}

}  // namespace caravan
