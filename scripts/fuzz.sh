#!/usr/bin/env bash
# Runs libFuzzer on the project's own parsers, under AddressSanitizer and
# UndefinedBehaviorSanitizer, in build-fuzz/. Run scripts/build.sh first, for the libraries.
#
#   scripts/fuzz.sh [PARSER ...]    by default all of them; a wrong name lists them
#
#   FUZZ_SECONDS=60   how long each parser is tried, on one core
#
# The inputs found stay in build-fuzz/corpus/ for the next run. To repeat a fault:
#   LLMTRAIN_PARSER=deck build-fuzz/tests/fuzzer build-fuzz/deck-crash-...
set -euo pipefail
source "$(dirname "$0")/common.sh"
help_if_asked "$@"
folder=$root/build-fuzz
fuzzer=$folder/tests/fuzzer

system_packages clang-14 libclang-rt-14-dev libomp-14-dev
say "Building $fuzzer"
CC=clang-14 CXX=clang++-14 cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING \
  -DLLMTRAIN_FUZZ=ON -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-O1 -gline-tables-only"
build_targets "$folder" fuzzer

mapfile -t known < <("$fuzzer")
(($# > 0)) || set -- "${known[@]}"
for parser; do
  [[ " ${known[*]} " == *" $parser "* ]] || die "no parser is named '$parser'; try: ${known[*]}"
done

export TMPDIR=/dev/shm # each input becomes a file
failed=()
for parser; do
  log=$folder/$parser.log
  export LLMTRAIN_PARSER=$parser LLMTRAIN_CORPUS=$folder/corpus/$parser
  mkdir -p "$LLMTRAIN_CORPUS"
  if UBSAN_OPTIONS=print_stacktrace=1 "$fuzzer" -max_total_time="${FUZZ_SECONDS:-60}" -timeout=10 \
    -max_len=16384 -len_control=100 -artifact_prefix="$folder/$parser-" "$LLMTRAIN_CORPUS" \
    2>"$log"; then
    say "$parser: $(tail -n 1 "$log")"
  else
    tail -n 40 "$log" >&2
    failed+=("$parser")
  fi
done
((${#failed[@]} == 0)) || {
  say "Faults in: ${failed[*]}; see $folder/PARSER.log"
  exit 1
}
