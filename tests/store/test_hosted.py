"""What hosted services bring: rotating credentials, shards behind one address, full disks, other engines."""

import asyncio
import os
import subprocess
import sys
import urllib.request
from uuid import uuid4

import pytest

from soloq import App, Client, StoreError, StoreUnavailableError, Task, UsageError, Worker
from soloq.store.connection.link import raise_on_error
from soloq.store.connection.operation import ErrorReply
from tests.support.servers import RedisServer, free_port, wait_for
from tests.support.workers import burst, serving

both_ways = pytest.mark.parametrize(
    "enqueue",
    [lambda client: client.enqueue(Task("t")), lambda client: asyncio.run(client.aenqueue(Task("t")))],
    ids=["sync", "async"],
)

PROVIDER = """
from pathlib import Path
from redis.credentials import CredentialProvider

class FromFile(CredentialProvider):
    def get_credentials(self):
        return "app", Path(__file__).with_name("token").read_text()

instance = FromFile()
"""


class Tokens:
    """A server whose one user has a password that rotates, and a provider that reads it from a file."""

    def __init__(self, server, folder):
        self.admin, self.file, self.module = server.client(), folder / "token", f"login_{uuid4().hex}"
        (folder / f"{self.module}.py").write_text(PROVIDER)
        self.url = f"redis://{server.address}?credential_provider={self.module}:FromFile"
        self.rotate("first")

    def rotate(self, token):
        self.admin.execute_command(f"ACL SETUSER app on resetpass >{token} ~* &* +@all")
        self.file.with_suffix(".new").write_text(token)
        self.file.with_suffix(".new").replace(self.file)

    def connections(self):
        return {each["id"] for each in self.admin.client_list() if each["user"] == "app"}

    def expire(self):
        self.admin.execute_command("CLIENT KILL USER app")


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    with RedisServer(tmp_path / "redis", password="admin") as server:
        tokens = Tokens(server, tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        yield tokens
        sys.modules.pop(tokens.module, None)


def test_connections_are_renewed_with_the_new_token_before_the_old_one_expires(tokens, monkeypatch):
    def round_trip():
        return app.client.enqueue(Task("echo", b"back"), retention=60).result(timeout=30) == b"back"

    monkeypatch.setattr("soloq.store.connection.credentials.RENEW_AFTER", 0.2)
    app = App(tokens.url)
    app.handler("echo")(lambda task: task.payload)
    with app.client, serving(app):
        assert round_trip()
        (subscriber,) = wait_for(lambda: tokens.admin.client_list("pubsub"), "the subscriber")
        tokens.rotate("second")
        wait_for(lambda: round_trip() and subscriber["id"] not in tokens.connections(), "a new subscriber")
        tokens.rotate("third")
        tokens.expire()
        assert round_trip()


def test_a_connection_is_kept_until_it_is_due_for_renewal(tokens, monkeypatch):
    with Client(tokens.url.replace("FromFile", "instance")) as client:
        for lifetime, kept in (0, False), (60, True):
            monkeypatch.setattr("soloq.store.connection.credentials.RENEW_AFTER", lifetime)
            client.ping()
            before = max(map(int, tokens.connections()))
            client.ping()
            assert (max(map(int, tokens.connections())) == before) is kept


@both_ways
def test_a_connection_that_is_signed_out_signs_in_again(tokens, enqueue):
    client = Client(tokens.url)
    client.enqueue(Task("t"))
    client.store.run(client.store.link.request("", [("RESET",)]))
    assert enqueue(client).outcome == "created"


@both_ways
def test_a_failed_login_names_its_true_cause(tokens, enqueue):
    tokens.file.write_text("hunter2")
    with pytest.raises(StoreError, match=r"authentication failed.*credential provider login_") as refused:
        enqueue(Client(tokens.url))
    assert "hunter2" not in str(refused.value)
    tokens.file.unlink()
    with pytest.raises(StoreUnavailableError, match=r"authentication failed.*raised FileNotFoundError"):
        enqueue(Client(tokens.url, redis_timeout=1))
    with pytest.raises(StoreError, match=r"cannot load.*AttributeError"):
        enqueue(Client(tokens.url + "Typo"))
    with pytest.raises(StoreError, match="has no get_credentials"):
        enqueue(Client(tokens.url.replace("FromFile", "Path")))


@pytest.mark.parametrize(
    "url", ["redis://:pw@h?credential_provider=a:b", "redis://h?credential_provider=a/b"]
)
def test_a_url_with_an_unusable_provider_is_refused(url):
    with pytest.raises(UsageError, match="credential_provider="):
        Client(url).ping()


def test_the_cli_and_the_supervisor_find_the_provider_through_the_url(tokens, tmp_path):
    def readiness():
        try:
            return urllib.request.urlopen(f"http://{address}/readyz", timeout=10).status
        except urllib.error.HTTPError as error:
            return error.read().decode().strip()
        except OSError:
            return None

    (tmp_path / "shop.py").write_text(f"import soloq\napp = soloq.App({tokens.url!r})\n")
    # -P keeps the working directory off the path, as for a console script.
    soloq, address = [sys.executable, "-P", "-m", "soloq"], f"127.0.0.1:{free_port()}"
    with subprocess.Popen([*soloq, "worker", "shop:app", "--http", address], cwd=tmp_path) as worker:
        try:
            subprocess.run([*soloq, "stats", "--url", tokens.url], cwd=tmp_path, check=True)
            wait_for(lambda: readiness() == 200, "the worker to be ready")
            tokens.file.write_text("wrong")
            tokens.expire()
            wait_for(lambda: readiness() == "Redis authentication failed", "the probe to tell why")
            tokens.rotate("second")
            wait_for(lambda: readiness() == 200, "the worker to be ready again")
        finally:
            worker.terminate()


@both_ways
def test_a_server_that_cannot_save_says_so_and_can_still_be_read(tmp_path, enqueue):
    with RedisServer(tmp_path, "save 3600 1") as server:
        admin = server.client()
        Client(server.url).enqueue(Task("t"))
        os.mkdir(tmp_path / "dump.rdb")
        admin.bgsave()
        wait_for(lambda: admin.info()["rdb_last_bgsave_status"] == "err", "the save to fail")
        app = App(server.url)
        with pytest.raises(StoreError, match="cannot save to its disk"):
            enqueue(app.client)
        assert app.inspector.queues() == ["default"]
        admin.config_set("stop-writes-on-bgsave-error", "no")
        assert enqueue(app.client).outcome == "created"
        assert admin.llen("asynq:{default}:pending") == 2


def test_a_worker_outlasts_a_full_disk(tmp_path, caplog):
    with RedisServer(tmp_path, "save 3600 1") as server:
        admin, app = server.client(), App(server.url)
        app.handler("t")(lambda task: b"done")
        with app.client, serving(app):
            handle = app.client.enqueue(Task("t"), delay=1, retention=60)
            os.mkdir(tmp_path / "dump.rdb")
            admin.bgsave()
            wait_for(lambda: "cannot save to its disk" in caplog.text, "the worker to tell why")
            os.rmdir(tmp_path / "dump.rdb")
            admin.save()
            assert handle.result(timeout=30) == b"done"


@pytest.mark.parametrize(
    "config",
    [
        ['rename-command EVAL ""', 'rename-command EVALSHA ""'],
        ["user default on nopass ~* &* +@all -@scripting"],
    ],
)
def test_a_server_without_scripts_is_refused_at_the_start(tmp_path, config):
    with RedisServer(tmp_path, *config) as server:
        app = App(server.url)
        for start in Worker(app).run, lambda: app.client.enqueue(Task("t", b"secret")):
            with pytest.raises(StoreError, match="cannot run soloq's Lua scripts") as refused:
                start()
            assert "secret" not in str(refused.value)


def test_dragonflys_documented_error_gets_the_same_refusal():
    with pytest.raises(StoreError, match="cannot run soloq's Lua scripts"):
        raise_on_error(ErrorReply("ERR", "Error running script: script tried accessing undeclared key"))


def test_where_info_is_forbidden_the_worker_and_the_doctor_say_that_eviction_is_not_prevented(
    tmp_path, caplog
):
    with RedisServer(tmp_path, "user default on nopass ~* &* +@all -info") as server:
        burst(App(server.url))
        assert "refuses INFO, so soloq cannot prevent eviction" in caplog.text
        for query, level in ("", "warning"), ("?allow_eviction=true", "advice"):
            found = App(server.url + query).inspector.diagnose()
            assert [each.level for each in found if "cannot prevent eviction" in each.text] == [level]
