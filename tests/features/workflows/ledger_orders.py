"""Workflows of random shapes, whose steps write to a ledger. A run's shape follows from its seed and path."""

import asyncio
import random
from contextlib import suppress
from typing import NamedTuple

from soloq import TaskFailedError, current, flow

MAX_PAYLOAD = 60_000
"""Of an app that runs them, so that one large result passes the limit of a journal."""
EVENTS_OF_A_STEP = 3
_STAGES = {"step": 8, "fan-out": 4, "caught": 1, "race": 2, "signal": 2, "sleep": 1, "start": 1}
_FATAL = "error", "misuse", "limit"


class Code(NamedTuple):
    """What a deploy changes."""

    swaps_queues: bool = False
    new_step_every: int = 0
    """An unguarded edit, for one order in this many: a run is held by the code that it did not start with."""


class Outcome(NamedTuple):
    ids: list[str]
    signals: list[int]


def events_of(path):
    return [{"path": path, "part": part} for part in range(EVENTS_OF_A_STEP)]


def declare(app, queues, effects, code=Code(), pace=1):  # noqa: B008
    """Returns the workflow. `effects` has the async methods `charge(path, undo)` and `refund(path, by)`.

    `pace` is the length of a wait, in seconds.
    """

    @app.task(name="charge", queue=queues[1], max_retry=1, retry_delay=pace / 2)
    async def charge(path: tuple[int, ...], undo: str | None) -> str:
        for event in events_of(path):
            current().emit(event)
        await effects.charge(path, undo)
        return current().id

    @app.task(name="refund", max_retry=1, retry_delay=pace / 2)
    async def refund(path: tuple[int, ...]) -> None:
        await effects.refund(path, "undo")

    @app.task(name="clean up", max_retry=10_000, retry_delay=pace / 2)
    async def clean_up(path: tuple[int, ...]) -> None:
        await effects.refund(path, "body")

    @app.task(name="other", queue=queues[0])
    async def other(size: int) -> str:
        return "x" * size

    class Body:
        def __init__(self, seed, path):
            self.seed, self.path, self.outcome = seed, path, Outcome([], [])
            self.chance = random.Random(f"{seed} {path}")
            self.cleans_up_itself = self.chance.random() < 0.2
            self.started = []

        def anywhere(self, task):
            return task.using(queue=queues[(self.chance.randrange(2) + code.swaps_queues) % 2])

        def step(self, path, *, has_undo=True):
            is_child = has_undo and len(path) < 7 and self.chance.random() < 0.2
            undo = self.chance.choice(["step", "function", *[None] * (not is_child)]) if has_undo else None
            undo = "body" if undo and self.cleans_up_itself else undo
            if is_child:
                step = self.anywhere(order).using(max_retry=self.chance.randrange(2)).run(self.seed, path, [])
            else:
                step = self.anywhere(charge).run(path, undo)
            undoer = self.anywhere(refund)
            if undo == "step":
                return step.with_undo(undoer.run(path))
            return step.with_undo(lambda result: undoer.run(path)) if undo == "function" else step

        def note(self, *results):
            for result in results:
                self.outcome.ids.extend([result] if isinstance(result, str) else result.ids)

        async def run(self):
            kinds = self.chance.choices(list(_STAGES), _STAGES.values(), k=self.chance.randint(1, 4))
            if self.chance.random() < 0.1:
                kinds.append("error" if self.cleans_up_itself else self.chance.choice(_FATAL))
            for stage, kind in enumerate(kinds):
                flow.emit({"stage": [*self.path, stage]})
                await self.stage(kind, (*self.path, stage))
            for started in self.started[::2]:
                self.note(await started)

        async def stage(self, kind, at):
            match kind:
                case "fan-out":
                    self.note(*await flow.all(self.step((*at, n)) for n in range(self.chance.randint(2, 5))))
                case "caught":
                    with suppress(TaskFailedError):
                        self.note(await self.step((*at, 0), has_undo=False))
                case "race":
                    step = self.step((*at, 0), has_undo=False)
                    winner, value = await flow.first(step=step, go=flow.signal("go"), late=flow.sleep(pace))
                    self.note(*[value] * (winner == "step"))
                    self.outcome.signals.extend([value] * (winner == "go"))
                case "signal":
                    with suppress(TimeoutError):
                        self.outcome.signals.append(await flow.signal("go", timeout=2 * pace, type=int))
                case "sleep":
                    await flow.sleep(pace)
                # The body's own clean-up does not wait for a step that it has started.
                case "start" if not self.cleans_up_itself:
                    self.started.append(await flow.start(self.step((*at, 0))))
                case "error":
                    raise ValueError("planned")
                case "misuse":
                    await asyncio.sleep(1)
                case "limit":
                    await flow.all(other.run(MAX_PAYLOAD // 2 + n) for n in range(3))
                case _:
                    self.note(await self.step((*at, 0)))

    @app.workflow(name="order", queue=queues[0], retry_delay=pace / 2)
    async def order(seed: int, path: tuple[int, ...], signals: list[int]) -> Outcome:
        if code.new_step_every and path[0] % code.new_step_every == 0:
            await other.run(0)
        body = Body(seed, path)
        body.outcome.signals.extend(signals)
        restarts = len(path) == 2 and body.chance.random() < 0.2
        try:
            await body.run()
        except (Exception, flow.Cancelled):
            if body.cleans_up_itself:
                await body.anywhere(clean_up).run(path)
            raise
        if restarts:
            await order.restart(seed, (path[0], path[1] + 1), body.outcome.signals)
        return body.outcome

    return order
