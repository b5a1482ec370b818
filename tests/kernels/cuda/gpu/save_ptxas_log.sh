#!/usr/bin/env bash
# Usage: save_ptxas_log.sh COMPILER_COMMAND...
# Saves the command's standard error in OBJECT_FILE.log, and prints all of it but ptxas's statistics.

previous_argument=
for argument in "$@"; do
  [[ $previous_argument == -o ]] && log_path=$argument.log
  previous_argument=$argument
done
"$@" 2>"$log_path"
exit_code=$?
grep -vE '^ptxas info|bytes stack frame' "$log_path" >&2
exit "$exit_code"
