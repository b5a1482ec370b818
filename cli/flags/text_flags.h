#pragma once

// Flags whose value is a long text or JSON. These functions throw CLI::ValidationError.

#include <array>
#include <functional>
#include <string>

#include "CLI/CLI.hpp"
#include "caravan/v1/inference.pb.h"

namespace caravan {

// Adds `flag` TEXT and `flag`-file FILE, which exclude each other. `on_text` receives valid UTF-8.
// A file's byte-order mark is removed, and its CRLF line endings become LF.
std::array<CLI::Option*, 2> AddTextFlags(CLI::App& app, const std::string& flag,
                                         const std::string& help,
                                         const std::function<void(const std::string&)>& on_text);

void ParseJsonFlag(const std::string& flag, const std::string& json,
                   google::protobuf::Message& message);

// Returns a request in which the repeated field `field_name` has the elements of the array `json`.
v1::GenerateRequest ParseRequestArrayFlag(const std::string& field_name, const std::string& json);

}  // namespace caravan
