"""Real MySQL and MariaDB servers for tests, with their default settings for locks and collations."""

import getpass
import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.servers import free_port, release_port, wait_for

_SETTINGS = "innodb-flush-log-at-trx-commit=0", "sync-binlog=0", "performance-schema=off", "log-bin=bin"


def program(kind):
    if kind == "mariadb":
        return shutil.which("mariadbd") or shutil.which("/usr/sbin/mariadbd")
    # A `mysqld` on PATH is often MariaDB.
    return shutil.which(Path(__file__).parents[2] / ".tools/mysql/bin/mysqld")


class MysqlServer:
    """`kind` is "mysql" or "mariadb". The user root has no password."""

    def __init__(self, kind):
        if program(kind) is None:
            missing = pytest.fail if os.environ.get("SOLOQ_REQUIRE_TOOLS") == "1" else pytest.skip
            missing(f"{kind} was not found. `sh scripts/install-mysql.sh` installs it.")
        self.kind = kind
        self._names = (f"test{number}" for number in itertools.count())

    def __enter__(self):
        # pytest's folders can be longer than a socket's path may be.
        self.dir, self.port = Path(tempfile.mkdtemp(prefix="soloq-mysql-")), free_port()
        self.socket, server = str(self.dir / "socket"), program(self.kind)
        common = ["--no-defaults", f"--user={getpass.getuser()}", f"--datadir={self.dir}/data"]
        if self.kind == "mysql":
            install, own = [server, *common, "--initialize-insecure"], ["--mysqlx=off"]
        else:
            install = ["mariadb-install-db", *common, "--auth-root-authentication-method=normal"]
            own = ["--character-set-server=utf8mb4", "--binlog-format=row"]
        subprocess.run(install, check=True, capture_output=True)
        place = (
            f"socket={self.socket}",
            "bind-address=127.0.0.1",
            f"port={self.port}",
            f"server-id={self.port}",
        )
        with open(self.dir / "log", "w") as log:
            command = [server, *common, *own, *(f"--{each}" for each in (*place, *_SETTINGS))]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_for(self._answers, f"{self.kind} to start", timeout=90)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        release_port(self.port)
        shutil.rmtree(self.dir)

    def _answers(self):
        import pymysql

        assert self._process.poll() is None, (self.dir / "log").read_text()
        with suppress(pymysql.OperationalError):
            return self.sql("select 1")

    def sql(self, statement):
        """Its rows, as dicts."""
        import pymysql

        connection = pymysql.connect(unix_socket=self.socket, user="root", autocommit=True)
        with connection, connection.cursor(pymysql.cursors.DictCursor) as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall())

    def new_database(self):
        self.sql(f"create database {(name := next(self._names))}")
        return name

    def url(self, name):
        """For SQLAlchemy."""
        return f"{self.kind}+pymysql://root@/{name}?unix_socket={self.socket}"

    def follow(self, primary):
        """Replicate all that `primary` does from now on. This server stays writable, as by default."""
        is_mysql = self.kind == "mysql"
        (at,) = primary.sql("show binary log status" if is_mysql else "show master status")
        options = {"host": "127.0.0.1", "port": primary.port, "user": "root"}
        options |= {"log_file": at["File"], "log_pos": at["Position"]}
        verb, word = ("replication source", "source") if is_mysql else ("master", "master")
        self.sql(
            f"change {verb} to {', '.join(f'{word}_{name}={value!r}' for name, value in options.items())}"
        )
        self.sql("start replica")

    def replication_error(self):
        return self.sql("show replica status")[0]["Last_SQL_Error"]


@pytest.fixture(scope="module")
def mysql():
    with MysqlServer("mysql") as server:
        yield server


@pytest.fixture(scope="module")
def mariadb():
    with MysqlServer("mariadb") as server:
        yield server
