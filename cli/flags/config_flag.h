#pragma once

#include "CLI/CLI.hpp"

namespace caravan {

// Adds --config FILE. Each line of the file is `KEY = VALUE`, where KEY is a flag of `app` without
// its leading hyphens. A flag on the command line overrides its own key and the keys that it
// excludes. Errors name the file and the line.
void AddConfigFlag(CLI::App& app);

}  // namespace caravan
