"""A Worker with no supervisor."""

import asyncio
import signal

import pytest

from soloq import UsageError, Worker


def test_run_inside_an_event_loop_says_what_to_use_instead(app):
    async def main():
        Worker(app).run()

    with pytest.raises(UsageError, match="async with"):
        asyncio.run(main())


def test_an_app_with_no_tasks_gets_a_warning(app, caplog):
    Worker(app, burst=True).run()
    assert caplog.text.count("no tasks or handlers") == 1
    app.handler("t")(lambda task: None)
    Worker(app, burst=True).run()
    assert caplog.text.count("no tasks or handlers") == 1


def test_run_gives_back_the_signal_handlers_that_it_found(app):
    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGTSTP
    before = list(map(signal.getsignal, numbers))
    Worker(app, burst=True).run()
    assert list(map(signal.getsignal, numbers)) == before
