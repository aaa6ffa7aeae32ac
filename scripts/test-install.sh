#!/bin/sh
# Usage: test-install.sh PYTHON
# Check that the built wheel, and the last commit installed by git URL, each run `soloq demo`
# outside the checkout, in a new environment with only the declared dependencies.
set -eu

python=$1
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH SOLOQ_URL

runs_the_demo() {
    environment=$scratch/$1
    "$python" -m venv --without-pip "$environment"
    "$python" -m pip --python "$environment/bin/python" install --quiet --no-compile "$2"
    (cd "$scratch" && "$environment/bin/soloq" demo)
    echo "soloq demo ran from the $1 install."
}

"$python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" .
runs_the_demo wheel "$scratch"/soloq-*.whl
runs_the_demo git "git+file://$checkout"
