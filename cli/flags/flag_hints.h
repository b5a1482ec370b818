#pragma once

#include <optional>
#include <span>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/string_view.h"

namespace caravan {

// In this header, `app` is a command's parser, whose name is "caravan COMMAND".

// Returns the first of `arguments` that has the form of a flag but is not a flag of `app`, without
// any "=VALUE".
std::optional<std::string> FindUnknownFlag(const CLI::App& app,
                                           std::span<const std::string> arguments);

// Returns sentences that say what to use instead of `flag`, which `app` does not have: the
// equivalent of another server's flag, one of `other_apps` that has it, or a similar flag.
std::optional<std::string> GetUnknownFlagHint(const CLI::App& app, const std::string& flag,
                                              std::span<const CLI::App* const> other_apps = {});

}  // namespace caravan
