"""One deployment under load and faults, from its start to its audit."""

import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime
from queue import Queue
from typing import NamedTuple

from soloq import Inspector
from tests.chaos import audit, ledger
from tests.chaos.deployment import PATIENCE, Producer, Store, Worker, eventually
from tests.chaos.faults import Strike
from tests.chaos.ledger import (
    Absence,
    Cancel,
    Cancelled,
    Fault,
    Kill,
    Result,
    RunResult,
    Settings,
    Skipped,
    Start,
)
from tests.chaos.operating import OperatorThread
from tests.chaos.workload import KINDS, TICKS

# One request in seven is refused or merged, but for the filler.
_REQUESTS_FOR_A_TASK = 1.16
# Of the tasks, for the blocking producer and the async one.
_SHARES = 0.7, 0.3


class Plan(NamedTuple):
    deployment: str
    tasks: int
    """The least that are stored. Producers go on for as long as the faults do."""
    seconds: float
    faults: dict
    """How often each strikes."""
    workers: tuple = (2, 1, 1)
    """The processes of each supervisor."""
    lease: float = 15
    filler: float = 0
    """The share of tasks that do nothing, and so cost the least. They let two cores reach a million."""
    shuffled: bool = True
    env: dict = {}  # noqa: RUF012


def run(plan, seed, folder):
    """Returns an `audit.Report`."""
    folder.mkdir(parents=True)
    with ExitStack() as cleanup:
        book = cleanup.enter_context(closing(ledger.Ledger(folder)))
        book.write(Settings(plan.lease))
        _watch_for_stalls(book, cleanup)
        store = Store(plan.deployment, folder / "redis", cleanup)
        place = store, folder, cleanup
        workers = [Worker(index, count, plan, *place) for index, count in enumerate(plan.workers)]
        for worker in workers:
            worker.serving()
        rate = (plan.filler + (1 - plan.filler) * _REQUESTS_FOR_A_TASK) * plan.tasks / plan.seconds
        producers = [
            Producer(index, (seed, share * plan.tasks, share * rate, rate, plan.filler), *place)
            for index, share in enumerate(_SHARES)
        ]
        eventually(lambda: sum(path.stat().st_size for path in folder.glob("*.ledger")) > 20_000, "a load")
        victims = {
            "worker": workers,
            "blocking producer": producers[:1],
            "async producer": producers[1:],
            **{name: [store] for name in ("store", "network", "queue")},
        }
        (operator := OperatorThread(store.url, seed, book)).start()
        cleanup.callback(operator.abandon)
        problems = _inflict_all(plan, seed, victims, book)
        (folder / "enough").touch()
        problems += operator.finish(60 + 10 * plan.lease)
        problems += _wind_down(plan, store, workers, producers, folder)
        entries = ledger.read(folder)
        book.write(*(kept := [*_read_what_was_kept(store, entries), *_kills_for_a_cancel(folder)]))
        report = audit.of_ledgers([*entries, *kept])
        for server in store.primaries():
            with server.client() as client:
                report.problems += audit.of_store(client, report.kept_ids)
        report.problems += [*problems, *_alarming_logs(folder)]
        return report


def _watch_for_stalls(book, cleanup):
    """A machine so busy that this process stands still has frozen the workers too, and the links."""
    over = threading.Event()

    def watch():
        last = time.time()
        while not over.wait(0.1):
            if (now := time.time()) - last > 1:
                book.write(Absence("the machine stalled", last, now, "frozen"))
            last = now

    (watcher := threading.Thread(target=watch)).start()
    cleanup.callback(watcher.join)
    cleanup.callback(over.set)


def _timetable(plan, seed):
    """When each fault is due. Long ones keep clear of the end, so that the run does not wait for them."""
    faults = [fault for fault, count in plan.faults.items() for _ in range(count)]
    chance = random.Random(seed)
    if not plan.shuffled:
        return [(plan.seconds * place / len(faults), fault) for place, fault in enumerate(faults)]
    due = [(chance.uniform(0, plan.seconds * (0.8 if fault.is_long else 1)), fault) for fault in faults]
    return sorted(due, key=lambda each: each[0])


def _inflict_all(plan, seed, victims, book):
    """The seed fixes the workload, and the faults' order and lengths. The system decides the interleaving."""
    timetable, began = _timetable(plan, seed), time.monotonic()
    free = {kind: Queue() for kind in victims}
    for kind, each in victims.items():
        for victim in each:
            free[kind].put(victim)

    def inflict(moment, fault):
        time.sleep(max(0, began + moment - time.monotonic()))
        victim = free[fault.victim].get()
        try:
            strike = Strike(fault.name, random.Random(f"{seed} fault {moment}"), plan.lease, book)
            fault(victim, strike)
            book.write(Fault(fault.name, strike.began, time.time()))
        finally:
            free[fault.victim].put(victim)

    with ExitStack() as stack:
        pools = {kind: stack.enter_context(ThreadPoolExecutor(len(each))) for kind, each in victims.items()}
        done = [(fault, pools[fault.victim].submit(inflict, moment, fault)) for moment, fault in timetable]
    return [f"{fault.name}: {future.exception()!r}" for fault, future in done if future.exception()]


def _wind_down(plan, store, workers, producers, folder):
    statuses = [producer.process.wait(4 * PATIENCE) for producer in producers]
    problems = [f"a producer failed: exit status {status}" for status in statuses if status]
    try:
        # A backlog behind a rate limit drains at that rate, so a longer run gets longer.
        patience = 60 + 10 * plan.lease + plan.seconds / 2
        eventually(lambda: all(map(_is_drained, store.primaries())), "the queues to drain", patience)
    except TimeoutError as error:
        problems.append(f"not drained: {error}")
    with ThreadPoolExecutor(len(workers)) as pool:
        stops = [pool.submit(worker.stop) for worker in workers]
    return problems + [f"a supervisor failed: {stop.exception()!r}" for stop in stops if stop.exception()]


def _is_drained(server):
    states = "pending", "active", "scheduled", "retry", "groups", "watches", "outbox:*", "run_jobs"
    with server.client() as client:
        # One script sees a moment, and may look at keys of any slot on this server without naming them.
        busy = "for _, pattern in ipairs(ARGV) do if #redis.call('KEYS', pattern) > 0 then return 1 end end"
        patterns = [f"asynq:{{*}}:{state}" for state in states]
        return not client.eval(busy, 0, *patterns, "asynq:limit:*:held:*")


def _read_what_was_kept(store, entries):
    """Yields the results, the cancelled tasks and the count of skipped ticks, as ledger entries."""
    numbers = {e.task_id: e.subject for e in entries if isinstance(e, Start) and e.kind == "result"}
    with Inspector(store.url) as inspector:
        for info in inspector.iter_tasks(KINDS["result"].queue, "completed"):
            progress = info.progress.message if info.progress else "none"
            yield Result(numbers.get(info.id, 0), json.loads(info.result or b"null"), progress)
        for info in inspector.iter_tasks(KINDS["run"].queue, "completed"):
            yield RunResult(json.loads(info.payload)["number"], info.id, json.loads(info.result))
        for key in {entry.key for entry in entries if isinstance(entry, Cancel)}:
            for info in inspector.iter_tasks(KINDS["tagged"].queue, "archived", tag=f"order:{key}"):
                yield Cancelled(json.loads(info.payload)["number"], info.id)
        yield Skipped(sum(entry.skipped for entry in inspector.schedules()))
        # The workers stopped between a tick's enqueue and its run.
        yield Skipped(inspector.apply_all("delete", TICKS, "pending").done)


def _kills_for_a_cancel(folder):
    """A process that holds the interpreter lock cannot stop a cancelled task, and so is killed."""
    kill = re.compile(
        r'"time": "([^"]+)".*"pid": (\d+),.*after a cancel, so its unresponsive process is killed'
        r'(?s:.*?)"pid": \2,.*worker process (\d+) was killed'
    )
    for log in folder.glob("worker-*.log"):
        for when, _, pid in kill.findall(log.read_text()):
            moment = datetime.fromisoformat(when).timestamp()
            yield Kill("a cancel in an unresponsive process", moment, moment + 1, [int(pid)])


def _alarming_logs(folder):
    for log in folder.glob("*.log"):
        lines = log.read_text().splitlines()
        alarming = [line for line in lines if '"critical"' in line or not line.startswith("{")]
        yield from (f"{log.name}: {line[:1000]}" for line in alarming[-3:])
