"""What a worker stores of an error."""

import pydantic
import pytest
from pydantic import SecretStr

from soloq import Task
from soloq.model.secrets import STARS
from tests.support.workers import burst

SECRET = SecretStr("hunter" * 20)


class Login(pydantic.BaseModel):
    user: str
    password: SecretStr


@pytest.mark.parametrize("padding", [0, 950])
def test_an_error_that_quotes_a_secret_is_masked_before_it_is_cut(app, inspector, padding):
    @app.task(max_retry=0)
    def call(key: SecretStr):
        raise ValueError(f"{'.' * padding}401 for /?key={key.get_secret_value()}{'.' * 2 * padding}")

    handle = call.enqueue(SECRET)
    burst(app)
    info = handle.info()
    assert f"401 for /?key={STARS}" in info.last_error
    assert "hunter" not in f"{info.last_error}{info.traceback}{info.failures}"
    assert inspector.search_all("hunter").total == 0


def test_a_refused_payload_is_not_quoted_if_it_has_a_secret(app, client):
    @app.task(name="login")
    def login(login: Login): ...

    handle = client.enqueue(Task.json("login", {"login": {"password": SECRET}}))
    burst(app)
    info = handle.info()
    assert "Field required" in info.last_error
    assert "hunter" not in f"{info.last_error}{info.traceback}{info.failures}"


def test_a_steps_traceback_is_in_its_runs_traceback_and_not_in_its_error(app):
    @app.task(max_retry=0)
    def charge():
        raise ValueError("declined")

    @app.workflow
    async def order():
        await charge.run()

    handle = order.enqueue()
    burst(app)
    info = handle.info()
    assert info.last_error.endswith("failed: ValueError: declined") and "\n" not in info.last_error
    assert "in charge" in info.traceback


def test_an_aggregators_error_shows_no_secret_of_its_member(app, client, advance):
    @app.aggregator(grace_period=1)
    def join(group, members):
        if any(b"hunter" in member.payload for member in members):
            raise ValueError(f"401 for {SECRET.get_secret_value()}")
        return Task("batch")

    app.handler("batch")(lambda task: None)
    handle = client.enqueue(Task.json("call", {"key": SECRET}), group="calls", max_retry=0)
    client.enqueue(Task("call"), group="calls")
    for _ in range(2):
        advance(1)
        burst(app)
    assert handle.info().last_error == f"ValueError: 401 for {STARS}"
