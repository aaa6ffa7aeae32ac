"""Workflows that only soloq is measured with: long chains, chats, nested fan-outs and restarts."""

import time

from benchmarks.contenders.workload import job, ledger
from soloq import App, flow

app = App(job.url)
MESSAGE = "x" * 4000


def mark(number: int) -> None:
    ledger.ran[number] = time.time()
    ledger.runs[number] += 1


@app.task(name="step")
async def step(number: int) -> None:
    mark(number)


@app.workflow(name="chain")
async def chain(first: int, length: int) -> None:
    for number in range(first, first + length):
        await step.run(number)


def mark_cpu(number: int) -> None:
    """No task here is due at any time, so that column holds the worker's CPU time."""
    ledger.due[number] = time.process_time()
    mark(number)


@app.task(name="answer")
async def answer(number: int, history: list[str]) -> str:
    mark_cpu(number)
    return MESSAGE


@app.workflow(name="chat")
async def chat(first: int, length: int) -> None:
    history: list[str] = []
    for number in range(first, first + length):
        history.append(await answer.run(number, history))


@app.task(name="plain-chat")
async def plain_chat(first: int, length: int, history: list[str] | None = None) -> None:
    """The same calls with no workflow: each task enqueues the next."""
    mark_cpu(first)
    if length > 1:
        await plain_chat.aenqueue(first + 1, length - 1, [*(history or ()), MESSAGE])


@app.task(name="row")
async def row(number: int) -> None:
    pass


@app.workflow(name="batch")
async def batch(size: int) -> None:
    await flow.all(map(row.run, range(size)))


@app.workflow(name="import")
async def import_(children: int, size: int, last: int) -> None:
    await flow.all(batch.run(size) for _ in range(children))
    await step.run(last)


@app.workflow(name="loop")
async def loop(number: int, pauses: list[int]) -> None:
    await step.run(number)
    if number in pauses:
        await flow.signal("go on")
    await loop.restart(number + 1, pauses)
