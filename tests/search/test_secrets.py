"""A SecretStr reaches the handler, and no screen, terminal or search."""

import json
import re
from base64 import b64decode
from hashlib import md5
from typing import Any
from urllib.parse import urlencode

import pydantic
import pytest
from pydantic import SecretStr

from soloq import PayloadError, Task, Unique, current, flow
from soloq.features.limits.values import digest_and_label
from soloq.model.secrets import MARK, STARS, masked, scrubbed
from tests.support.workers import burst

SECRET = "hunter2"


class Login(pydantic.BaseModel):
    user: str
    password: SecretStr
    pin: pydantic.Secret[int] | None = None


@pytest.mark.parametrize("secret", [SECRET, ",", '":"', "a\\", "\r\t\r \t\t", "é\n", "user"])
def test_marks_change_no_value_and_hide_every_secret(app, secret):
    @app.task
    def job(login: Login, keys: list[SecretStr], note: str, extra: Any = None) -> dict[str, Login]: ...

    login = Login(user="ann", password=secret, pin=4321)
    task = job.task(login, [SecretStr(secret), SecretStr("other")], "plain", {"a", "b"})
    assert job.arguments(task)["login"] == login
    assert json.loads(task.payload)["keys"] == [secret, "other"]
    shown = json.loads(masked(task.payload))
    assert (shown["keys"], shown["note"]) == ([STARS, STARS], "plain")
    assert shown["login"] == {"user": "ann", "password": STARS, "pin": STARS}
    result = job.definition.results.write({"x": login})
    assert job.definition.results.read(result) == {"x": login}
    assert json.loads(masked(result))["x"]["password"] == STARS


def test_no_start_of_a_payload_shows_any_of_its_secret():
    payload = Task.json("job", {"token": SecretStr("ZZZZZZ"), "n": 1}).payload
    assert b"ZZZZZZ" in payload
    whole = pydantic.Secret[Login](Login(user="ZZ", password="ZZZ"))
    assert b"Z" not in masked(Task.json("job", [whole]).payload)
    assert [size for size in range(len(payload) + 1) if b"Z" in masked(payload[:size])] == []


def test_a_secret_default_and_a_result_with_no_annotation_are_marked(app):
    @app.task
    def job(token: SecretStr = SecretStr(SECRET)): ...  # noqa: B008

    assert masked(job.task().payload) == b'{"token":"**********"}'
    assert SECRET.encode() not in masked(job.definition.results.write([SecretStr(SECRET)]))


def test_a_key_keeps_the_name_that_it_had_without_marks(app):
    @app.task(name="job", unique=True)
    def job(token: SecretStr): ...

    task = job.task(SecretStr(SECRET))
    assert MARK in task.payload
    assert task.unique_key()[0] == "job:" + md5(b'{"token":"hunter2"}').hexdigest()


def test_names_that_are_made_from_secrets_stay_apart_and_hide_them(app):
    @app.task(fair="token", unique=Unique(key=lambda token: f"sync:{token.get_secret_value()}"))
    def job(token: SecretStr): ...

    tasks = [job.task(SecretStr(secret)) for secret in (SECRET, "hunter3")]
    names = {name for task in tasks for name in (task.fair_key, *task.unique_key(), repr(task))}
    assert len(names) == 7
    assert [name for name in names if "hunter" in name] == []


def test_a_limit_shows_no_secret_value_and_keeps_its_digest():
    digest, label = digest_and_label([SecretStr(SECRET)])
    assert (digest, label[:10], SECRET in label) == (digest_and_label([SECRET])[0], STARS, False)


def test_an_edit_keeps_a_secret_masked_and_never_stores_its_stars(client, inspector):
    handle = client.enqueue(Task.json("job", {"token": SecretStr(SECRET), "n": 1}))
    with pytest.raises(PayloadError, match="stars"):
        inspector.update_payload("default", handle.id, masked(handle.info().payload))
    inspector.update_payload("default", handle.id, json.dumps({"token": SECRET, "n": 2}).encode())
    assert json.loads(masked(handle.info().payload)) == {"token": STARS, "n": 2}


@pytest.fixture
def logins(app):
    """A completed task whose key cools, and a waiting one whose key is made from its secret."""

    @app.task(name="login", retention=600, unique=Unique.once_per(600))
    def login(user: str, password: SecretStr) -> SecretStr:
        assert password.get_secret_value() == SECRET
        return SecretStr("hunter-token")

    done = login.enqueue("ann", SecretStr(SECRET))
    burst(app)
    assert done.result(0).get_secret_value() == "hunter-token"
    waiting = login.using(task_id="waits", unique=Unique(by=["user", "password"]))
    waiting.enqueue("bob", SecretStr(SECRET))
    return done.id


def test_the_command_line_masks_secrets(logins, soloq):
    commands = [f"task inspect {logins}", "task list -s pending", "task list -s completed", "unique list"]
    for command in commands:
        for output in soloq(command).output, soloq(command, "--json").output:
            assert (STARS in output, "hunter" in output) == (True, False), output


def test_the_dashboard_masks_secrets(logins, visitor):
    task = f"queue=default&id={logins}"
    pages = [f"task?{task}", f"api/task?{task}", "queue?queue=default", "unique", "unique?kind=cooling"]
    for page in *pages, f"download?{task}&part=payload", f"download?{task}&part=result":
        text = visitor.http.get(f"/{page}").text
        if page.startswith("api"):
            text = str(
                pydantic.TypeAdapter(pydantic.Base64Bytes).validate_python(json.loads(text)["payload"])
            )
        assert (STARS in text, "hunter" in text) == (True, False), page


def test_a_run_shows_no_secret_of_its_arguments_steps_or_signals(app, soloq, visitor, inspector):
    errors = [ValueError("try again")]

    @app.task(retry_delay=0)
    def exchange(code: SecretStr) -> SecretStr:
        if errors:
            raise errors.pop()
        return SecretStr("hunter-token")

    @app.workflow(retention=600)
    async def connect(code: SecretStr) -> None:
        await exchange.run(code)
        await flow.signal("approve", type=SecretStr)
        await flow.sleep(600)

    handle = connect.enqueue(SecretStr(SECRET))
    handle.signal("approve", SecretStr("hunter-pin"))
    burst(app), burst(app)
    run = f"queue=default&id={handle.id}"
    pages = ["workflows", f"workflow?{run}", f"task?{run}", f"step?{run}&number=0", f"step?{run}&number=1"]
    texts = [visitor.http.get(f"/{page}").raise_for_status().text for page in pages]
    for read in f"workflow?{run}", f"steps?{run}", "workflows":
        text = visitor.http.get(f"/api/{read}").raise_for_status().text
        encoded = re.findall(r'"(?:payload|result|arguments)":"([\w+/=]*)"', text)
        texts += [text, *(str(b64decode(each)) for each in encoded)]
    texts += [soloq("workflow inspect", handle.id, *option).output for option in ([], ["--json"])]
    assert [text for text in texts if "hunter" in text] == []
    assert STARS in texts[1] and "try again" in texts[3]
    assert inspector.search_all("hunter").total == 0
    assert [match.found_in for match in inspector.search_all("try again").matches] == ["steps"]


def test_a_secret_of_any_type_can_be_a_parameter(app):
    @app.task
    def job(pin: pydantic.Secret[int]): ...

    task = job.task(pydantic.Secret[int](4321))
    assert (job.arguments(task)["pin"].get_secret_value(), masked(task.payload)) == (
        4321,
        b'{"pin":"**********"}',
    )


@pytest.mark.parametrize("secret", ["hunter2", "hunter two/+=", 'hunter"é\\', "hunter\n2", "hunter'é"])
def test_an_error_loses_each_spelling_of_a_secret(secret):
    payload = Task.json("job", {"key": SecretStr(secret)}).payload
    body = json.dumps({"key": secret})
    quoted = secret, repr(secret), repr(secret.encode()), body, repr({"body": body}), repr(body.encode())
    for error in *(f"bad key {each}" for each in quoted), f"401 for /?{urlencode({'key': secret})}&n=1":
        assert (STARS in scrubbed(error, payload), "hunter" in scrubbed(error, payload)) == (True, False)


def test_a_progress_message_shows_no_secret(app):
    @app.task(retention=60)
    def log_in(password: SecretStr) -> None:
        current().progress(1, message=f"trying {password.get_secret_value()}")

    handle = log_in.enqueue(SecretStr(SECRET))
    burst(app)
    assert handle.info().progress.message == f"trying {STARS}"


def test_a_short_secret_spoils_no_longer_number():
    payload = Task.json("job", {"pin": SecretStr("40")}).payload
    assert scrubbed("401 for pin 40, order 1040", payload) == f"401 for pin {STARS}, order 1040"


def test_the_command_line_does_not_tell_a_secret_by_its_length(client, soloq):
    id = client.enqueue(Task.json("job", [SecretStr("x" * 99)])).id
    assert "Payload (JSON, 14 B)" in soloq("task inspect", id).stdout
