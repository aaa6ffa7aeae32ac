"""An error that quotes a SecretStr is logged with stars, whichever of the app's functions raised it."""

import json

import pytest
from pydantic import SecretStr

from soloq import Task
from soloq.model.secrets import STARS
from tests.support.periodic import due


def login(secret="hunter2"):
    return Task.json("login", {"token": SecretStr(secret)})


def refuse(*tasks):
    raise ValueError("refused " + " ".join(json.loads(task.payload)["token"] for task in tasks))


@pytest.mark.parametrize(("max_retry", "fate"), [(1, "will be retried"), (0, "is archived")])
def test_an_aggregators_errors_show_no_members_secret(app, advance, caplog, max_retry, fate):
    @app.aggregator(max_size=2)
    async def combine(group, members):
        return refuse(*members) if b"hunter-bad" in members[0].payload else Task("batch")

    app.client.enqueue_many([login("hunter-bad"), login("hunter-good")], group="g", max_retry=max_retry)
    due(app)
    assert "was not aggregated" in caplog.text and f"refused {STARS} {STARS}" in caplog.text
    advance(10)
    due(app)
    assert fate in caplog.text and "in combine" in caplog.text
    assert "hunter" not in caplog.text


@pytest.mark.parametrize("hook", ["before_tick", "after_tick", "before the enqueue", "after the enqueue"])
def test_a_hooks_error_shows_no_secret_of_a_schedule(app, advance, caplog, hook):
    def around(batch):
        if hook == "after the enqueue":
            yield
        refuse(*batch.tasks)

    if hook.endswith("tick"):
        getattr(app, hook)(lambda schedule, *_: refuse(schedule.task))
    else:
        app.before_tick(lambda *_: login("hunter-from-a-hook"))
        app.client.around_enqueue(around)
    app.schedule("@hourly", login())
    due(app)
    advance(3600)
    due(app)
    assert (f"refused {STARS}" in caplog.text, "hunter" in caplog.text) == (True, False)


def test_an_error_that_cannot_be_formatted_is_logged_by_its_class(app, caplog):
    class BrokenError(Exception):
        @property
        def __cause__(self):
            raise RuntimeError

    @app.aggregator(max_size=1)
    async def combine(group, members):
        raise BrokenError

    app.client.enqueue(login(), group="g")
    due(app)
    assert caplog.text.rstrip().endswith("tried again\nBrokenError")
