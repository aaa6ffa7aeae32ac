"""A producer process. It goes on until it has stored its quota and the file `enough` exists."""

import asyncio
import itertools
import os
import random
import sys
import time
from pathlib import Path

from soloq import OutcomeUnknownError, StoreFullError, StoreUnavailableError
from tests.chaos.app import FUNCTIONS, app, ledger
from tests.chaos.ledger import FOLDER, Request
from tests.chaos.policies import KINDS, QUEUES

_ERRORS = {OutcomeUnknownError: "unknown", StoreUnavailableError: "unwritten", StoreFullError: "unwritten"}
_ROUND = 20


def _draw(chance, number):
    name = chance.choices(list(KINDS), [kind.share for kind in KINDS.values()])[0]
    key = chance.randrange(KINDS[name].keys or 1)
    request = Request(number, name, key, 0, 0, "", chance.uniform(0.05, 2) if name == "delayed" else 0)
    options = {"if_duplicate": "return"}
    if name == "timed":
        # A timed lock is on the whole payload, and headers never count.
        return request, FUNCTIONS[name].using(headers={"number": str(number)}, **options).task(key, None)
    if name == "task_id":
        options["task_id"] = f"id-{key}"
    if request.delay:
        options["delay"] = request.delay
    return request, FUNCTIONS[name].using(**options).task(key, number)


async def _record(drawn, enqueue):
    sent = time.time()
    try:
        outcomes = [handle.outcome.value for handle in await enqueue([task for _, task in drawn])]
    except tuple(_ERRORS) as error:
        outcomes = [_ERRORS[type(error)]] * len(drawn)
    answered = time.time()
    for (request, _), outcome in zip(drawn, outcomes, strict=True):
        request.sent, request.answered, request.outcome = sent, answered, outcome
        request.batch = drawn[0][0].number
    ledger.write(*[request for request, _ in drawn])
    return outcomes.count("created")


async def _alone(tasks):
    return [await app.client.aenqueue(tasks[0])]


async def _blocking(tasks):
    return app.client.enqueue_many(tasks) if len(tasks) > 1 else [app.client.enqueue(tasks[0])]


async def _produce(index, seed, quota, rate):
    chance, numbers = random.Random(f"{seed} producer {index}"), itertools.count(index * 10**9 + 1)
    enough, parent = Path(os.environ[FOLDER], "enough"), os.getppid()
    created, due = 0, time.monotonic()
    while (created < quota or not enough.exists()) and os.getppid() == parent:
        drawn = [_draw(chance, next(numbers)) for _ in range(_ROUND)]
        if index % 2:
            counts = await asyncio.gather(*[_record([one], _alone) for one in drawn])
        else:
            batches = [[one for one in drawn if one[1].options.queue == queue] for queue in QUEUES]
            counts = [await _record(batch, _blocking) for batch in batches if batch]
        created += sum(counts)
        # It makes up for a few seconds of an outage, and no more.
        due = max(due + _ROUND / rate, time.monotonic() - 3)
        await asyncio.sleep(due - time.monotonic())


if __name__ == "__main__":
    asyncio.run(_produce(*map(int, sys.argv[1:])))
