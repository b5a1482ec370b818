// The time to check one API key, by the number of configured keys.

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/sha256.h"
#include "benchmark/benchmark.h"
#include "server/access/authentication.h"

namespace caravan {
namespace {

// kLast would be the worst case of a linear search. kAll also measures cache misses, and
// kLastByteMismatch is a configured key with a different last byte.
enum class KeyChoice { kFirst, kLast, kAll, kUnknown, kLastByteMismatch };

std::string MakeKey(int64_t index) { return ComputeSha256Hex(absl::StrCat(index)); }

std::vector<std::string> SelectKeys(KeyChoice choice, int64_t num_keys) {
  if (choice == KeyChoice::kFirst) return {MakeKey(0)};
  if (choice == KeyChoice::kLast) return {MakeKey(num_keys - 1)};
  if (choice == KeyChoice::kUnknown) return {MakeKey(-1)};
  if (choice == KeyChoice::kLastByteMismatch)
    return {MakeKey(0).substr(0, kSha256HexLength - 1) + "x"};
  std::vector<std::string> keys(num_keys);
  for (int i = 0; i < num_keys; ++i) keys[i] = MakeKey(i);
  return keys;
}

void BenchmarkCheckKey(benchmark::State& state, KeyChoice choice) {
  const int64_t num_keys = state.range(0);
  std::vector<ApiKeyEntry> entries(num_keys);
  for (int i = 0; i < num_keys; ++i) entries[i] = {absl::StrCat("tenant-", 10'000 + i), MakeKey(i)};
  const Authenticator authenticator({.port_name = "client", .api_keys = {"client", entries}});
  std::vector<std::string> headers = SelectKeys(choice, num_keys);
  for (std::string& header : headers) header.insert(0, "Bearer ");

  const bool is_valid = choice != KeyChoice::kUnknown && choice != KeyChoice::kLastByteMismatch;
  for (size_t index = 0; state.KeepRunning(); index = (index + 1) % headers.size()) {
    if (authenticator.AuthenticateTenant({headers[index]}).ok() != is_valid) {
      state.SkipWithError(is_valid ? "AuthenticateTenant rejected a valid key"
                                   : "AuthenticateTenant accepted an invalid key");
    }
  }
}

BENCHMARK_CAPTURE(BenchmarkCheckKey, first, KeyChoice::kFirst)->Arg(10)->Arg(10'000);
BENCHMARK_CAPTURE(BenchmarkCheckKey, last, KeyChoice::kLast)->Arg(10)->Arg(10'000);
BENCHMARK_CAPTURE(BenchmarkCheckKey, all, KeyChoice::kAll)->Arg(10)->Arg(10'000);
BENCHMARK_CAPTURE(BenchmarkCheckKey, unknown, KeyChoice::kUnknown)->Arg(10)->Arg(10'000);
BENCHMARK_CAPTURE(BenchmarkCheckKey, last_byte_mismatch, KeyChoice::kLastByteMismatch)
    ->Arg(10)
    ->Arg(10'000);

}  // namespace
}  // namespace caravan

BENCHMARK_MAIN();
