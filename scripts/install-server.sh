#!/bin/sh
# Make sure that Redis 6.2 or later, or Valkey, is on PATH or in .tools/bin. No service is started.
set -eu

cd "$(dirname "$0")/.."
tools=$PWD/.tools
PATH=$tools/bin:$PATH

usable() {
    "$1" --version 2>/dev/null | grep -Eq ' v=(6\.[2-9]|[7-9]\.|[1-9][0-9])'
}

# The binary acts on the name that it is called by.
adopt() {
    mkdir -p "$tools/bin"
    ln -sf "$1" "$tools/bin/redis-server"
    usable redis-server
}

from_conda() {
    sh scripts/conda-create.sh "$tools/server" redis-server && adopt "$tools/server/bin/redis-server"
}

from_homebrew() {
    command -v brew >/dev/null || return
    echo "Installing valkey with Homebrew."
    brew install valkey && adopt "$(brew --prefix valkey)/bin/valkey-server"
}

from_apt() {
    command -v apt-get >/dev/null || return
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    # redis-tools holds the server's binary. The redis-server package adds a link to it and a running service.
    echo "Installing redis-tools with ${sudo:+sudo }apt-get."
    $sudo apt-get update -qq && $sudo apt-get install -qq --yes redis-tools >/dev/null &&
        adopt /usr/bin/redis-check-rdb
}

usable redis-server || usable valkey-server || from_conda || from_homebrew || from_apt || {
    echo "Could not install a server. Put redis-server (6.2 or later) or valkey-server on PATH." >&2
    exit 1
}
