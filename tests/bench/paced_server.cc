// Runs the whole server on a simulated device, to measure the throughput of the host side:
//   paced_server STEP_MICROSECONDS
// Prints its client address and then its HTTP address, one on each line, and serves until its
// standard input is closed.

#include <iostream>
#include <limits>

#include "absl/strings/numbers.h"
#include "absl/synchronization/mutex.h"
#include "base/logging.h"
#include "base/status.h"
#include "cli/support/file_descriptor_limit.h"
#include "server/server.h"
#include "tests/bench/paced_runner.h"

namespace caravan {
namespace {

absl::Status RunServer(std::chrono::microseconds step_time) {
  // The batch limits are typical of a GPU. Only the default model's tokenizer and config are used.
  ASSIGN_OR_RETURN(LoadedModel model, LoadModel({.device = DeviceType::kCpu,
                                                 .num_threads = 1,
                                                 .max_batch_size = 1024,
                                                 .max_num_tokens = 8192,
                                                 .max_prompt_chunk = 1024,
                                                 .enable_speculation = false}));
  model.scheduler_options.cache.num_device_blocks = 100'000;
  model.runner =
      std::make_unique<PacedRunner>(model.config.vocab_size, /*max_steps_in_flight=*/2, step_time);
  ServerOptions options = {.listen = GetEphemeralLoopbackAddresses()};
  options.listen.http = "127.0.0.1:0";
  RaiseFileDescriptorLimit();
  ASSIGN_OR_RETURN(const auto server, Server::Start(std::move(model), std::move(options)));
  std::cout << server->addresses().client << '\n' << server->addresses().http << '\n' << std::flush;
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  return absl::OkStatus();
}

}  // namespace
}  // namespace caravan

int main(int argc, char** argv) {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);  // As `caravan` does.
  // The default logger writes to standard output, which is for the addresses.
  caravan::ConfigureLogging({.level = caravan::LogLevel::kWarning});
  int step_microseconds = 0;
  const absl::Status status =
      argc == 2 && absl::SimpleAtoi(argv[1], &step_microseconds)
          ? caravan::RunServer(std::chrono::microseconds(step_microseconds))
          : absl::InvalidArgumentError("usage: paced_server STEP_MICROSECONDS");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
