#pragma once

#include <cstdio>
#include <filesystem>
#include <string>

#include "tests/model/checkpoint/test_models.h"

namespace caravan {

// CARAVAN_BINARY overrides the path of the build's binary.
std::string GetCaravanBinary();

// A child process whose standard output is a pipe. The destructor stops it if it is still running.
class Process {
 public:
  struct Result {
    int exit_code;  // -1 if a signal terminated the process.
    std::string output;
  };

  // The shell parses `arguments`, so they may contain quotes and redirections.
  explicit Process(const std::string& arguments, const std::string& binary = GetCaravanBinary());
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  int pid() const { return pid_; }

  // Includes the newline. Returns an empty string at end of file.
  std::string ReadLine();

  // Reads the remaining output and waits for the process to exit.
  Result Wait();

  // Sends SIGTERM, and then waits.
  Result Stop();

 private:
  FILE* pipe_;
  const int pid_;
};

// Returns the arguments of `caravan serve` on ephemeral ports, with its log on standard output.
std::string MakeServeArguments(
    const std::string& flags,
    const std::filesystem::path& model_directory = GetTinyModelDirectory());

// Reads a server's log through its "Listening on" line, or to its end if the server exits first.
std::string ReadStartupLog(Process& server);

// Returns the address in the "Listening on" line. Fails the test if the server exits first.
std::string WaitForClientAddress(Process& server);

}  // namespace caravan
