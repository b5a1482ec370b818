#!/usr/bin/env bash
# Serves a model with two shards, sends two prompts with a long common prefix, and prints the KV
# events.
set -euo pipefail

caravan=$(dirname "$0")/../build/caravan
model=${1:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
prefix=$(printf 'Camel %d carries salt from the mines to the river. ' {1..8})

exec 3< <(exec "$caravan" serve --model "$model" --tensor-parallel-size 2 2>&1)
server_pid=$!
trap 'kill $server_pid 2>/dev/null; wait $server_pid' EXIT
while IFS= read -r line <&3; do
  echo "$line"
  [[ $line != *Listening* ]] || break
done
[[ $line == *Listening* ]] || exit 1

for suffix in "The last camel is number" "All of the camels carry"; do
  "$caravan" generate --max-tokens 5 --temperature 0.001 --top-p 0.001 "$prefix$suffix"
done
timeout 1 "$caravan" events || (($? == 124)) # `events` streams until it is stopped.
