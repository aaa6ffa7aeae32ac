#!/bin/sh
# Usage: install-mysql.sh [mysql|mariadb]
# Make sure that the long tests can find MySQL and MariaDB. They start servers of their own.
set -eu
cd "$(dirname "$0")/.."

# Debian has no MySQL, and conda-forge no MariaDB server.
[ "${1:-}" = mariadb ] || sh scripts/conda-create.sh "$PWD/.tools/mysql" mysql-server
[ "${1:-}" = mysql ] && exit

command -v mariadb-install-db >/dev/null && command -v my_print_defaults >/dev/null && exit
if command -v apt-get >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    echo "Installing MariaDB's programs with ${sudo:+sudo }apt-get."
    $sudo apt-get update -qq
    $sudo apt-get install -qq --yes --no-install-recommends mariadb-server-core mariadb-client-core >/dev/null
else
    echo "Could not install MariaDB. Put mariadbd on PATH, for example with: brew install mariadb" >&2
    exit 1
fi
