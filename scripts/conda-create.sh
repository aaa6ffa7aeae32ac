#!/bin/sh
# Usage: conda-create.sh DIR PACKAGE...
# Install conda-forge packages into DIR, once, with a conda tool that is already here.
set -eu

prefix=$1
shift
[ "$(cat "$prefix/.installed" 2>/dev/null)" = "$*" ] && exit

for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
        echo "Installing $* from conda-forge into $prefix, with $tool."
        "$tool" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
        echo "$*" >"$prefix/.installed"
        exit
    fi
done
echo "No micromamba, mamba or conda was found to install $* with." >&2
exit 1
