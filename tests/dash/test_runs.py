from tests.dash.test_dash import watch
from tests.support.sample_orders import Orders
from tests.support.sample_workflow import Publishing


def test_a_runs_screen_shows_its_steps(app):
    Publishing(app).start("doc", "a", "b")

    async def scene(terminal):
        await terminal.shows("2 queues")
        await terminal.press("enter")
        await terminal.shows("Scheduled 1")
        await terminal.shows("publish")
        await terminal.press("enter")
        await terminal.shows("2 succeeded")
        await terminal.shows("waits for signal “approved”")

    watch(app.inspector, scene)


def test_a_runs_screen_shows_what_was_undone(app):
    orders = Orders(app)
    orders.broken |= {"ship", "refund"}
    orders.start("undoing")

    async def scene(terminal):
        await terminal.shows("1 queue")
        await terminal.press("slash", *"order", "enter")
        await terminal.shows("Found 1 task")
        await terminal.press("enter")
        await terminal.shows("refund (undoes step 0)")
        await terminal.shows("Undos still to run: refund")

    watch(app.inspector, scene)
