import asyncio

from pydantic import SecretStr

from soloq import current, flow
from tests.dash.test_dash import watch
from tests.support.workers import burst


async def open_the_task(terminal, type):
    await terminal.shows("1 queue")
    await terminal.press("slash", *type, "enter")
    await terminal.shows("Found 1 task")
    await terminal.press("enter")


def test_a_runs_events_appear_live_as_text_and_outlast_it(app):
    @app.task(name="answer")
    def answer() -> None:
        for value in "[bold]Hello ", "[/oops]\x1b[2J", SecretStr("hunter2"):
            current().emit(value)

    @app.workflow(name="chat")
    async def chat() -> None:
        await flow.signal("go")
        await answer.run()
        flow.emit({"over": True})

    run = chat.enqueue()
    burst(app)

    async def scene(terminal):
        await open_the_task(terminal, "chat")
        await terminal.shows("waits for signal")
        assert "Stream" not in terminal.text
        await run.asignal("go")
        await asyncio.to_thread(burst, app)
        await terminal.shows("This task has ended")
        await terminal.shows("end  succeeded")
        for text in "data of step", "[bold]Hello [/oops]\\x1b[2J", "*****", 'data  {"over":true}':
            assert text in terminal.text
        assert "hunter2" not in terminal.text

    watch(app.inspector, scene)


def test_a_stream_that_is_too_long_to_read_at_once_shows_its_end(app):
    @app.task(name="talk", retention=60)
    def talk() -> None:
        for value in *["word " * 100_000] * 6, "the last words":
            current().emit(value)

    talk.enqueue()
    burst(app)

    async def scene(terminal):
        await open_the_task(terminal, "talk")
        await terminal.shows("last words")
        assert "completed" in terminal.text

    watch(app.inspector, scene)
