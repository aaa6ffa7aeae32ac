"""A stub of a Django task keeps Django's own results and signals."""

import pytest

pytest.importorskip("django.tasks")

from soloq import flow
from soloq.testing import isolated
from tests.contrib.test_django import get_app, tasks  # noqa: F401


def test_django_tasks_are_stubbed_until_the_block_ends(tasks):  # noqa: F811
    @get_app().workflow(retention=60, name="django-stubs")
    async def run() -> list:
        steps = flow.run(tasks.double, 4), flow.run(tasks.own_queue), flow.run(tasks.reindex, 7)
        return [getattr(each, "error", each) for each in await flow.all(*steps, errors="return")]

    with isolated(get_app()) as q:
        double = q.stub(tasks.double, lambda n: 3 * n)
        own_queue = q.stub(tasks.own_queue, returns="elsewhere")
        q.stub(tasks.reindex, raises=ValueError("no"))
        handle = run.enqueue()
        q.drain()
        assert handle.result(0) == [12, "elsewhere", "ValueError: no"]
        assert (double.calls, own_queue.calls) == ([{"n": 4}], [{}])
    assert tasks.double.call(4) == 8
