from tests.dash.test_dash import watch
from tests.support.sample_orders import Orders


def test_runs_are_listed_and_shown_in_their_own_states(app):
    orders = Orders(app)
    orders.broken |= {"ship", "refund"}
    orders.start("undoing", "owed")
    orders.hold()

    async def scene(terminal):
        await terminal.shows("1 queue")
        await terminal.press("w")
        await terminal.shows("Live 1  Held 1  Failed or cancelled 1  Undo failed 1  Completed 0")
        await terminal.shows("is held")
        await terminal.press("enter")
        await terminal.shows("waiting  held")
        await terminal.press("escape", "right", "right", "n")
        await terminal.shows("undo failed")
        await terminal.shows("Page 1 of 1")
        await terminal.press("enter")
        await terminal.shows("undoing  undo failed")
        await terminal.press("escape", "right", "right")
        await terminal.shows("No completed runs.")

    watch(app.inspector, scene)


def test_a_list_of_tasks_tells_a_held_run_from_one_that_will_be_retried(app):
    Orders(app).hold()

    async def scene(terminal):
        await terminal.shows("1 queue")
        await terminal.press("enter")
        await terminal.shows("is held")

    watch(app.inspector, scene)
