#!/usr/bin/env bash
# Runs the unit tests under AddressSanitizer, LeakSanitizer and UndefinedBehaviorSanitizer, in a
# build without CUDA in build-sanitize/. Run scripts/build.sh first, for the libraries.
#
#   scripts/sanitize.sh [CTEST_OPTION ...]
set -euo pipefail
source "$(dirname "$0")/common.sh"
help_if_asked "$@"
folder=$root/build-sanitize

say "Building the unit tests with sanitizers in $folder"
cmake -S "$root" --preset sanitize --log-level=WARNING
build_targets "$folder" all

# Open MPI's plug-ins leak, and once unloaded they have no name for a suppression to match.
# Tracing their stacks further, with the slow unwinder, makes tests several times slower.
cc -shared -fPIC -x c -o "$folder/libkeep_loaded.so" - <<<'int dlclose(void* h) { return 0; }'
export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} LD_PRELOAD=libkeep_loaded.so
export ASAN_OPTIONS=verify_asan_link_order=0
export LSAN_OPTIONS="suppressions='$root/scripts/library-leaks.supp':print_suppressions=0"
export UBSAN_OPTIONS=print_stacktrace=1
ctest --test-dir "$folder" --output-on-failure --no-tests=error "$@"
