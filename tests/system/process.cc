#include "tests/system/process.h"

#include <sys/wait.h>

#include <array>
#include <csignal>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace caravan {
namespace {

constexpr std::string_view kListeningMarker = "Listening on ";

}  // namespace

std::string GetCaravanBinary() { return GetEnv("CARAVAN_BINARY", CARAVAN_BINARY); }

// The shell prints its process id, which `exec` preserves.
Process::Process(const std::string& arguments, const std::string& binary)
    // NOLINTNEXTLINE(bugprone-command-processor): the command comes only from the test.
    : pipe_(popen(absl::StrCat("echo $$; exec '", binary, "' ", arguments).c_str(), "r")),
      pid_(std::stoi(ReadLine())) {}

Process::~Process() {
  if (pipe_ != nullptr) Stop();
}

std::string Process::ReadLine() {
  std::array<char, 4096> line{};
  return std::fgets(line.data(), line.size(), pipe_) == nullptr ? "" : line.data();
}

Process::Result Process::Wait() {
  std::string output;
  for (std::string line; !(line = ReadLine()).empty();) output += line;
  const int status = pclose(std::exchange(pipe_, nullptr));
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

Process::Result Process::Stop() {
  kill(pid_, SIGTERM);
  return Wait();
}

std::string MakeServeArguments(const std::string& flags,
                               const std::filesystem::path& model_directory) {
  return absl::StrCat(
      "serve --listen 127.0.0.1:0 --control-listen 127.0.0.1:0 "
      "--metrics-listen 127.0.0.1:0 --model '",
      model_directory.string(), "' ", flags, " 2>&1");
}

std::string ReadStartupLog(Process& server) {
  std::string log;
  for (std::string line; !(line = server.ReadLine()).empty();) {
    log += line;
    if (line.contains(kListeningMarker)) break;
  }
  return log;
}

std::string WaitForClientAddress(Process& server) {
  const std::string log = ReadStartupLog(server);
  const size_t marker_offset = log.find(kListeningMarker);
  if (marker_offset == std::string::npos) {
    ADD_FAILURE() << "the server exited before it listened:\n" << log;
    return "";
  }
  return std::string(
      absl::StripTrailingAsciiWhitespace(log.substr(marker_offset + kListeningMarker.size())));
}

}  // namespace caravan
