"""The workflows under faults. Each returns what its steps returned: see `workload.expected_steps`."""

import asyncio
import random
import time
from contextlib import suppress

import soloq
from soloq import TaskFailedError, TaskStateError, Unique, flow
from tests.chaos.recording import app, linger, recorded
from tests.chaos.workload import KINDS, SHARED, fan_out_of, shape_of

HERE, ELSEWHERE = KINDS["run"].queue, "other"


@app.task(queue=HERE)
async def step(number: int, place: int, given: int = 0, fails: bool = False) -> tuple[int, int, int | None]:
    chance = random.Random(number * 1000 + place)
    with recorded("step", [number, place], chance.random(), fails=fails) as task:
        await asyncio.sleep(chance.choice([0, 0, 0.01, 0.1]))
    return place, given + number + place, task.fence


@app.task(queue="keyed", unique=Unique(by="key"))
def shared_step(key: int) -> tuple[int, int, int | None]:
    with recorded("shared_step", key, random.random()) as task:
        time.sleep(0.2)
        for pause in linger(task, can_be_deaf=True):
            time.sleep(pause)
    return SHARED, key, task.fence


# Both write to Redis, so they must outlast its faults.
@app.task(queue=HERE, max_retry=10_000)
async def ask_for_approval(run_id: str, number: int) -> None:
    await approve.using(delay=number % 4 / 10).aenqueue(run_id, number)


@app.task(max_retry=10_000)
async def approve(run_id: str, number: int) -> None:
    with suppress(TaskStateError):
        await run.handle(run_id).asignal("approved", number)


@app.task(queue=HERE, max_retry=10_000)
async def ask_for_cancel(run_id: str) -> None:
    await cancel.aenqueue(run_id)


@app.task(max_retry=10_000)
async def cancel(run_id: str) -> None:
    """Once the run waits for its signal, so that no step is cancelled with it."""
    if len(await run.handle(run_id).asteps()) < 2:
        raise soloq.Snooze(0.1)
    with suppress(TaskStateError):
        await app.inspector.cancel_run.aio(HERE, run_id)


def _step_in_either_queue(number, place, *more):
    return step.using(queue=ELSEWHERE if place % 2 else HERE).run(number, place, *more)


@app.workflow
async def child(number: int, first_place: int) -> list[tuple[int, int, int | None]]:
    first = await step.run(number, first_place)
    await flow.sleep(0.05)
    return [first, await step.using(queue="default").run(number, first_place + 1, first[1])]


@app.workflow(name="run", queue=HERE, retention=KINDS["run"].retention)
async def run(key: int, number: int) -> list[tuple[int, int, int | None]]:
    match shape_of(number):
        case "chain":
            results = []
            for place in range(3):
                results.append(await _step_in_either_queue(number, place, results[-1][1] if results else 0))
            return results
        case "fan-out":
            return await flow.all(_step_in_either_queue(number, place) for place in range(fan_out_of(number)))
        case "shared":
            return list(await flow.all(shared_step.run(key), step.run(number, 0), shared_step.run(key)))
        case "signal":
            await ask_for_approval.run(soloq.current().id, number)
            return [await step.run(number, 0, await flow.signal("approved"))]
        case "cancel":
            await ask_for_cancel.run(soloq.current().id)
            try:
                await flow.signal("never sent")
            except flow.Cancelled:
                return [await step.using(queue=ELSEWHERE if key % 2 else HERE).run(number, 0, number)]
        case "children":
            first, second = await flow.all(child.run(number, 0), child.using(queue=HERE).run(number, 2))
            return first + second
    try:
        return [await step.using(queue=ELSEWHERE if key % 2 else HERE).run(number, 0, fails=True)]
    except TaskFailedError:
        return [(0, 0, None), await step.run(number, 1)]
