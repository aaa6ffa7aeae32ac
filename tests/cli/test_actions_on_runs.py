"""The commands and buttons for any task, used on a workflow's run."""

import pytest

from soloq import SkipRetry, Worker, flow
from soloq.web import Dashboard
from tests.inspector.states import Q
from tests.web.visitor import Visitor


@pytest.fixture
def order(app):
    """A run that has charged, waits for a signal, and refunds if anything goes wrong."""
    refunds = []

    @app.task(name="refund")
    def refund() -> None:
        refunds.append(1)

    @app.workflow(name="order")
    async def order() -> None:
        try:
            await flow.signal("packed")
            raise SkipRetry("no courier")
        except (SkipRetry, flow.Cancelled):
            await refund.run()
            raise

    def drain():
        Worker(app, burst=True).run()
        return len(refunds)

    handle = order.enqueue()
    drain()
    return handle, drain


@pytest.mark.parametrize("do", ["cancel", "archive"])
@pytest.mark.parametrize("force", [False, True])
def test_a_run_cleans_up_unless_it_is_forced(soloq, order, do, force):
    run, drain = order
    said = soloq(f"task {do} {'--force' * force}", run.id).stdout
    assert ("cleans up first" in said, run.info().state == "archived") == (not force, force)
    assert (drain(), run.info().state) == (int(not force), "archived")


def test_a_live_run_is_deleted_only_by_force(app, soloq, order):
    run, _ = order
    page = Visitor(Dashboard(app, auth="none")).open("/task", queue=Q, id=run.id)
    assert "Cancel it first" in page.press("Delete").press("Delete").notice
    assert "--force" in soloq("task deleteall -s scheduled --yes", exits=4).stderr
    soloq("task deleteall -s scheduled --yes --force")
    assert app.inspector.find(run.id) == []


def test_a_run_that_has_cleaned_up_is_not_simply_run_again(app, soloq, order):
    run, drain = order
    run.signal("packed")
    assert drain() == 1
    assert "rewind" in soloq("task run --yes", run.id, exits=4).stderr
    listing = Visitor(Dashboard(app, auth="none")).open("/queue", queue=Q, state="archived")
    assert "rewind" in listing.press("Run all").press("Run").notice
    assert run.info().state == "archived"
