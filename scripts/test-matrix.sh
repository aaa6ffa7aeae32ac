#!/bin/sh
# Run the tests on the oldest and newest Python against each kind of server, all from conda-forge.
# Arguments go to pytest.
set -eu

tools=$PWD/.tools
failed=
for python in 3.11 3.15; do
    sh scripts/conda-create.sh "$tools/python$python" "python=$python"
    for server in redis-server=6.2 redis-server valkey-server; do
        prefix=$tools/$(echo "$server" | tr = -)
        sh scripts/conda-create.sh "$prefix" "$server"
        binary=$prefix/bin/${server%=*}
        echo "Python $python, $("$binary" --version)"
        PATH=$PATH:$prefix/bin SOLOQ_TEST_SERVER=$binary \
            make test PYTHON="$tools/python$python/bin/python" VENV="$tools/venv$python" ARGS="$*" ||
            failed="$failed Python $python with $server;"
    done
done
[ -z "$failed" ] || { echo "Failed:$failed" >&2; exit 1; }
