#!/usr/bin/env bash
# Writes 4 MB of English prose to datasets/quickstart.txt in the working folder, unless it exists.
#
# The text is Jane Austen's six novels (public domain), as Julia Silge collected them for the R
# package janeaustenr (MIT licence). Debian's r-cran-janeaustenr is only unpacked, not installed,
# since it would bring R with it.
set -euo pipefail
source "$(dirname "$0")/common.sh"
help_if_asked "$@"

text=$PWD/datasets/quickstart.txt
package=r-cran-janeaustenr
[[ ! -s $text ]] || exit 0
command -v apt-get >/dev/null || die "apt-get is missing; put some MB of English text in $text"

say "Writing Jane Austen's novels, from the package $package, to $text"
system_packages python3
mkdir -p "$PWD/datasets"
work=$(mktemp -d "$PWD/datasets/unpack.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
if ! apt-get download -qq "$package" 2>/dev/null; then
  refresh_package_lists
  apt-get download -qq "$package"
fi
dpkg-deb --extract "$package"_*.deb .
python3 "$root/scripts/unpack_novels.py" usr/lib/R/site-library/janeaustenr/data/Rdata.rdb text
mv text "$text"
