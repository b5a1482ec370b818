#!/usr/bin/env bash
# Measures the throughput cost of one request with a penalty among 256, when steps overlap:
#   tests/bench/paced_penalty.sh [BUILD_DIRECTORY] [STEP_MICROSECONDS]
# 255 clients and one long stream run concurrently, first without and then with a penalty.
set -euo pipefail

build_directory=${1:-build}
step_microseconds=${2:-5000}
caravan=$build_directory/caravan

# The server exits when this script does, because its standard input closes.
coproc server { exec "$build_directory/tests/bench/paced_server" "$step_microseconds"; }
read -r address <&"${server[0]}"

tokens_per_second=()
for penalty in 0 0.5; do
  "$caravan" generate x --address "$address" --ignore-eos --max-tokens 8000 \
    --frequency-penalty "$penalty" >/dev/null &
  stream_pid=$!
  report=$("$caravan" bench --address "$address" --workload batch --clients 255 --requests 1020 \
    --runs 3 --json)
  if ! kill "$stream_pid" 2>/dev/null; then
    echo "the stream with --frequency-penalty $penalty ended before the benchmark" >&2
    exit 1
  fi
  wait "$stream_pid" || true
  tokens_per_second+=("$(python3 -c '
import json, sys
print(json.load(sys.stdin)["workloads"][0]["servers"][0]["median"]["output_tokens_per_second"])
' <<<"$report")")
done

awk -v baseline="${tokens_per_second[0]}" -v penalized="${tokens_per_second[1]}" 'BEGIN {
  printf "%.0f tokens/s without the penalty, %.0f with it: a cost of %.1f%%\n",
    baseline, penalized, 100 * (1 - penalized / baseline)
}'
