#pragma once

namespace caravan {

// Initializes the process and runs the command that `argv` selects. Returns the exit status, except
// that a command's error exits the process directly.
int RunProgram(int argc, char** argv);

}  // namespace caravan
