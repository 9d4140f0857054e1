# shellcheck shell=bash
# What the other scripts share. Source it; do not run it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
# An installed copy may be read-only, or shared.
[[ -e $root/CMakeLists.txt ]] || venv=${XDG_CACHE_HOME:-~/.cache}/llmtrain/venv

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 2
}

# Answers --help with the comment at the top of the calling script.
help_if_asked() {
  [[ ${1:-} == -h || ${1:-} == --help ]] || return 0
  sed -n '2,/^[^#]/s/^# \?//p' "$0"
  exit 0
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs those of the named Debian packages that are missing. Where that is impossible, as on
# most clusters, the site's modules may supply them, so this only warns.
system_packages() {
  [[ ${LLMTRAIN_APT:-ON} != OFF ]] || return 0
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ! command -v apt-get >/dev/null || ! as_root true 2>/dev/null; then
    say "Cannot install packages here; expecting the site to provide: ${missing[*]}"
    return 0
  fi
  say "Installing ${missing[*]}"
  refresh_package_lists
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

# One unreachable third-party source fails the update but leaves the other lists usable.
refresh_package_lists() {
  as_root apt-get update -qq >&2 || say "Could not update every package list; going on"
}

# Brings $venv up to requirements/$1.txt.
python_packages() {
  if [[ ! -x $venv/bin/pip ]]; then
    system_packages python3-venv ca-certificates
    say "Creating $venv"
    python3 -m venv "$venv"
  fi
  say "Installing what is missing of requirements/$1.txt"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile \
    --requirement "$root/requirements/$1.txt" >&2
}

# build_targets FOLDER [TARGET ...]
build_targets() {
  cmake --build "$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${@:2}"
}
