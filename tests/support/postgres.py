"""A real PostgreSQL server for tests, on a unix socket of its own."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.servers import wait_for

_SETTINGS = "listen_addresses=", "fsync=off", "shared_buffers=16MB", "dynamic_shared_memory_type=mmap"


def programs():
    """The folder of initdb and postgres, or None. Debian keeps them off PATH."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    return max(
        (path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")),
        key=lambda folder: float(folder.parent.name),
        default=None,
    )


class PostgresServer:
    def __init__(self, *settings, standby_of=None):
        self._settings, self._primary = [*_SETTINGS, *settings], standby_of
        self._programs = programs()
        self._names = (f"test{number}" for number in itertools.count())

    def __enter__(self):
        # Not among pytest's folders, which only their owner may enter.
        self.dir = Path(tempfile.mkdtemp(prefix="soloq-postgres-"))
        options = {"cwd": self.dir, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.dir, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        flags = "--auth=trust", "--username=test", "--encoding=UTF8", "--no-locale", "--no-sync"
        command = [self._programs / "initdb", *flags, "data"]
        if self._primary:
            flags = "--username=test", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"
            command = [self._programs / "pg_basebackup", *flags, "--host", self._primary.dir, "-D", "data"]
        subprocess.run(command, check=True, **options)
        settings = [f"--{setting}" for setting in self._settings]
        with open(self.dir / "log", "w") as log:
            command = [self._programs / "postgres", "-D", "data", "-k", self.dir, *settings]
            self._process = subprocess.Popen(command, stderr=log, **options)
        wait_for(self._answers, "PostgreSQL to start")
        return self

    def __exit__(self, *_):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        shutil.rmtree(self.dir)

    def _answers(self):
        assert self._process.poll() is None, (self.dir / "log").read_text()
        check = [
            self._programs / "pg_isready",
            "--quiet",
            "--host",
            self.dir,
            "--username",
            "test",
            "-d",
            "postgres",
        ]
        return subprocess.run(check).returncode == 0

    def connect(self, name="postgres"):
        # It cannot be imported on a machine without PostgreSQL's library.
        import psycopg

        return psycopg.connect(host=str(self.dir), user="test", dbname=name, autocommit=True)

    def new_database(self):
        with self.connect() as connection:
            connection.execute(f"create database {(name := next(self._names))}")
        return name

    def url(self, name):
        """For SQLAlchemy, sync or async."""
        return f"postgresql+psycopg://test@/{name}?host={self.dir}"


@pytest.fixture(scope="module")
def postgres():
    if programs() is None:
        missing = pytest.fail if os.environ.get("SOLOQ_REQUIRE_TOOLS") == "1" else pytest.skip
        missing("PostgreSQL was not found. `sh scripts/install-postgres.sh` installs it.")
    with PostgresServer() as server:
        yield server
