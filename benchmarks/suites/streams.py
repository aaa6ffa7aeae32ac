"""Streams: emitting, and reading through each interface, at two sizes. Worker and readers share a process."""

import asyncio
import time
from statistics import median

from benchmarks.lab import Lab
from benchmarks.rows import Measurement, Readings, Row
from benchmarks.suites.interfaces import LINEAR, Timings, User, at_two_sizes, expect, once, read
from soloq import App, TaskHandle, Worker, current

LATENCY = Row("streams.latency", "From `emit` to a waiting reader, p50", "ms")


@at_two_sizes(
    "A stream of {} events",
    900,
    emit=("emit them", LINEAR),
    read=("`stream`", LINEAR),
    aread=("`astream`", LINEAR),
    command=("`soloq stream`", LINEAR),
    page=("its page", LINEAR),
)
def one_stream(user: User, size: int) -> Timings:
    @user.app.task
    async def talk() -> None:
        for _ in range(size):
            current().emit(" token")

    async def count() -> int:
        return len([event async for event in handle.astream()])

    handle = talk.enqueue()
    yield "emit", user.work()
    yield "read", read(lambda: expect(len(list(handle.stream())), size + 1))
    with asyncio.Runner() as loop:
        yield "aread", read(lambda: expect(loop.run(count()), size + 1))
    yield "command", user.command(f"stream {handle.id}")
    yield "page", user.page(f"/stream?queue=default&id={handle.id}")


@at_two_sizes("{} streams of 20 events", 200, follow=("follow them as they are emitted", LINEAR))
def many_streams(user: User, size: int) -> Timings:
    @user.app.task
    async def talk() -> None:
        for _ in range(20):
            current().emit(" token")
            await asyncio.sleep(0)

    async def follow(handle: TaskHandle[None]) -> None:
        expect(len([event async for event in handle.astream()]), 21)

    async def follow_all() -> None:
        await asyncio.gather(*map(follow, handles), user.worker().serve())

    handles = user.enqueue_many(talk.task() for _ in range(size))
    yield "follow", once(lambda: asyncio.run(follow_all()))


def latency(lab: Lab) -> Readings:
    app = App(lab.url)
    lab.callback(app.client.close)

    @app.task
    async def talk() -> None:
        for _ in range(lab.scaled(200)):
            await asyncio.sleep(0.005)
            current().emit(time.perf_counter())

    async def delays() -> list[float]:
        async with Worker(app):
            events = (await talk.aenqueue()).astream(type=float)
            return [time.perf_counter() - event.value async for event in events if event.kind == "data"]

    yield LATENCY, 1000 * median(asyncio.run(delays()))


MEASUREMENTS = [Measurement((LATENCY,), latency)]
