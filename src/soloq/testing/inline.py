"""Run async code that has to call plain functions, all on the caller's thread."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from soloq.app.middleware import Offload

T = TypeVar("T")


def run_inline(work: Callable[[Offload], Coroutine[Any, Any, T]]) -> T:
    """The loop pauses while a plain function runs, which may then use an ORM or a loop of its own."""
    calls: list[tuple[Callable[[], Any], asyncio.Future[tuple[Any, BaseException | None]]]] = []
    loop = asyncio.new_event_loop()

    async def offload(function: Callable[[Any], Any], argument: Any) -> Any:
        context, ended = contextvars.copy_context(), loop.create_future()
        calls.append((lambda: context.run(function, argument), ended))
        loop.stop()
        value, error = await ended
        if error is not None:
            raise error
        return await value if asyncio.iscoroutine(value) else value

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        main = runner.get_loop().create_task(work(offload))
        main.add_done_callback(stop := lambda _: loop.stop())
        try:
            while not main.done():
                loop.run_forever()
                while calls:
                    call, ended = calls.pop(0)
                    try:
                        ended.set_result((call(), None))
                    except BaseException as error:
                        ended.set_result((None, error))
        finally:
            main.remove_done_callback(stop)
        return main.result()
