#!/usr/bin/env bash
# Runs clang-format, clang-tidy, ruff, mypy and shellcheck, and reports all that fail.
#
#   scripts/lint.sh [--all | --since COMMIT]
#
# clang-tidy is slow, so it sees only the files that a change affects, through headers too.
# The change is what differs from origin/main or, if nothing does, the last commit.
#
#   --all            tidy every file
#   --since COMMIT   tidy what has changed since COMMIT
set -euo pipefail
source "$(dirname "$0")/common.sh"
help_if_asked "$@"
cd "$root"

files() {
  git ls-files --cached --others --exclude-standard -- "$@" |
    while read -r file; do [[ ! -f $file ]] || echo "$file"; done
}

changed_since() {
  git diff --name-only "$1" --
  git ls-files --others --exclude-standard
}

default_base() {
  local base
  base=$(git merge-base HEAD origin/main 2>/dev/null) || base=HEAD
  [[ -n $(changed_since "$base") ]] || base=HEAD~
  git rev-parse --verify --quiet "$base" || true
}

# The given files, one a line, and all that include them. A header is always included by its path
# below include/, src/ or tests/.
with_dependants() {
  local known=$1 previous=""
  while [[ $known != "$previous" ]]; do
    previous=$known
    known=$({
      echo "$previous"
      sed -n 's|^[^/]*/\(.*\.hpp\)$|#include "\1"|p' <<<"$previous" |
        grep --fixed-strings --files-with-matches --file - "${sources[@]}" || true
    } | sort -u)
  done
  echo "$known"
}

tidy() {
  local file affected units=()
  affected=$(files '*.cpp')
  if [[ -n $base ]] && git diff --quiet "$base" -- .clang-tidy; then
    affected=$(with_dependants "$(changed_since "$base")")
  fi
  for file in $affected; do
    [[ $file == *.cpp && -f $file ]] || continue
    if grep --quiet --fixed-strings "/$file\"" build/compile_commands.json; then
      units+=("$file")
    else
      say "Not tidying $file, which this build leaves out"
    fi
  done
  say "Files to tidy: ${#units[@]}"
  ((${#units[@]} > 0)) || return 0
  printf '%s\n' "${units[@]}" |
    xargs --max-procs "$(nproc)" --max-args 1 clang-tidy-14 -p build --quiet \
      --extra-arg={-Wno-unknown-warning-option,-Wno-ignored-optimization-argument,-Wno-error} 2>&1 |
    sed '/^[0-9]* warnings\? generated\.$/d'
}

failed=()
check() {
  say "$1"
  "${@:2}" || failed+=("$1")
}

case "$#:${1:-}" in
  0:) base=$(default_base) ;;
  1:--all) base="" ;;
  2:--since) base=$(git rev-parse --verify --quiet "$2^{commit}") || die "$2 is not a commit" ;;
  *) die "unknown arguments '$*'; give --all, --since COMMIT or nothing" ;;
esac
# Other versions of clang format differently and have other checks.
system_packages git clang-format-14 clang-tidy-14 libomp-14-dev shellcheck
python_packages lint
[[ -e build/compile_commands.json ]] || scripts/build.sh
cmake -B build --log-level=WARNING >/dev/null # finds new source files

mapfile -t sources < <(files '*.cpp' '*.hpp' '*.cu' '*.cuh')
mapfile -t shell_scripts < <(files '*.sh' '*.bash' '*.sbatch' .ci/run)
check clang-format clang-format-14 --dry-run --Werror "${sources[@]}"
check "ruff check" "$venv/bin/ruff" check --quiet
check "ruff format" "$venv/bin/ruff" format --quiet --diff
check mypy "$venv/bin/mypy"
check shellcheck shellcheck --external-sources --source-path scripts "${shell_scripts[@]}"
check clang-tidy tidy

if ((${#failed[@]} > 0)); then
  say "Failed: ${failed[*]}"
  exit 1
fi
say "All checks passed"
