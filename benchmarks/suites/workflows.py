"""Workflows beside BullMQ's flows, Celery's canvas and Dramatiq's composition. Steps do nothing."""

import time
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from benchmarks.environments import BenchError
from benchmarks.job import CHAIN
from benchmarks.lab import Lab
from benchmarks.rows import NODE, Measurement, Readings, Row, Times, Under
from soloq import Client, Inspector, Task

RIVALS = frozenset({"workflows"})
# Long enough for the slowest contender's run to end before the next begins.
IDLE_GAP = 0.03
QUIET_SECONDS = 5
# Chains before each measurement, so that Node has compiled its code.
WARM_UP = 500


class Moments(NamedTuple):
    """When each workflow was enqueued, and when each step ran, without the warm-up."""

    sent: list[float]
    ran: list[float]


def run_workflows(lab: Lab, count: int, steps: int, mode: str = "bulk", **extras: Any) -> Moments:
    """Only the first has a time of sending, unless they are paced. contenders/flows.py has the layout."""
    lab.module += "_flows"
    settings, warm_up = lab.contender.flows, lab.scaled(WARM_UP, least=1)
    extras["warm_up"] = warm_up
    lab.prepare(CHAIN * warm_up + steps, extras=extras, concurrency=settings.get("concurrency", 100))
    lab.work(*settings.get("arguments", ()))
    lab.produce(range(warm_up + count), mode=mode)
    lab.wait()
    return Moments(lab.ledger.due[warm_up:][:count].tolist(), lab.ledger.ran[CHAIN * warm_up :].tolist())


def ends_of_chains(ran: list[float]) -> list[float]:
    chains = [ran[first : first + CHAIN] for first in range(0, len(ran), CHAIN)]
    if any(earlier > later for chain in chains for earlier, later in pairwise(chain)):
        raise BenchError("A chain's steps ran out of order.")
    return [chain[-1] for chain in chains]


def end_of_fan_out(ran: list[float]) -> float:
    if max(ran) > ran[-1]:
        raise BenchError("A fan-out was joined before all of its steps had run.")
    return ran[-1]


CHAINS = Row("workflows.chains", "1,000 runs of 5 steps", "ms", (Times(2, NODE),), RIVALS)
FAN_OUT = Row("workflows.fan-out", "A fan-out of 10,000, and its join", "ms", (Times(2, NODE),), RIVALS)
IDLE = Row("workflows.idle", "One idle run of 5 steps, p50", "ms", (Times(1, NODE),), RIVALS)


def chains(lab: Lab) -> Readings:
    sent, ran = run_workflows(lab, runs := lab.scaled(1000), CHAIN * runs)
    yield CHAINS, 1000 * (max(ends_of_chains(ran)) - sent[0])


def idle(lab: Lab) -> Readings:
    sent, ran = run_workflows(lab, runs := lab.scaled(150), CHAIN * runs, "paced", gap=IDLE_GAP)
    yield IDLE, 1000 * median(end - start for start, end in zip(sent, ends_of_chains(ran), strict=True))


def run_fan_out(lab: Lab, size: int) -> float:
    """Seconds from the enqueue to the join."""
    sent, ran = run_workflows(lab, 1, size + 1, fan_out=size)
    return end_of_fan_out(ran) - sent[0]


def fan_out(lab: Lab) -> Readings:
    yield FAN_OUT, 1000 * run_fan_out(lab, lab.scaled(10_000))


def growth(members: int, smaller: Measurement | None = None) -> Measurement:
    name, label = f"workflows.fan-out-{members}", f"A fan-out of {members:,}"
    targets = (Times(1 / 1.5, smaller.rows[0]),) if smaller else ()
    cost = Row(name, f"{label}: time for each step", "µs", targets)
    hold = Row(f"{name}-redis-hold", f"{label}: longest call to Redis", "ms", (Under(20),))

    def run(lab: Lab) -> Readings:
        # The join counts towards a run's limit of 100,000 steps.
        size, seconds = min(lab.scaled(members), 100_000) - 1, []
        longest = lab.longest_call(lambda: seconds.append(run_fan_out(lab, size)))
        yield cost, 1e6 * seconds[0] / size
        yield hold, longest

    return Measurement((cost, hold), run)


WAITING = "100,000 runs that wait for a signal"
FEW_MEMORY = Row("workflows.waiting-memory-few", "10,000 runs that wait for a signal: worker process", "MB")
WAITING_MEMORY = Row(
    "workflows.waiting-memory", f"{WAITING}: worker process", "MB", (Times(1 / 1.1, FEW_MEMORY),)
)
WAITING_CPU = Row("workflows.waiting-redis-cpu", f"{WAITING}: Redis CPU", "%", (Under(1),))
WAITING_BYTES = Row("workflows.waiting-redis-memory", f"{WAITING}: Redis memory for each", "bytes")


def waiting(lab: Lab) -> Readings:
    from soloq.inspector.inspector import Inspector

    lab.module += "_flows"
    lab.prepare(runs := lab.scaled(100_000), extras={"waits": True})
    empty = lab.redis.info("memory")["used_memory"]
    lab.produce(few := range(runs // 10))
    lab.work()
    lab.wait(few)
    yield FEW_MEMORY, lab.worker_megabytes
    lab.produce(range(few.stop, runs))
    lab.wait()
    with Inspector(lab.url) as inspector:

        def all_wait() -> bool:
            info = inspector.queue_info("default")
            return info.scheduled == info.size == runs

        lab.worker.until(all_wait, "every run to wait")
    before, seconds = lab.redis_seconds(), max(QUIET_SECONDS * min(lab.scale, 1), 0.5)
    time.sleep(seconds)
    yield WAITING_CPU, 100 * (lab.redis_seconds() - before) / seconds
    yield WAITING_MEMORY, lab.worker_megabytes
    yield WAITING_BYTES, (lab.redis.info("memory")["used_memory"] - empty) / runs


def start_long_flows(lab: Lab, tasks: int, processes: int = 1) -> Client:
    """Starts workers for contenders/soloq_long_flows.py, and returns a client once all of them are up."""
    lab.module += "_long_flows"
    lab.prepare(tasks)
    lab.work("--processes", str(processes))
    with Inspector(lab.url) as inspector:
        lab.worker.until(lambda: len(inspector.servers()) >= processes, "the workers", 120)
    return lab.enter_context(Client(lab.url))


def run_in_order(lab: Lab, client: Client, type: str, numbers: range) -> None:
    client.enqueue(Task.json(type, {"first": numbers.start, "length": len(numbers)}))
    lab.wait(numbers)
    if any(earlier > later for earlier, later in pairwise(lab.ledger.ran[numbers.start : numbers.stop])):
        raise BenchError("A chain's steps ran out of order.")


def long_chain(processes: int) -> Measurement:
    suffix, where = (f"-{processes}-processes", f", on {processes} processes") if processes > 1 else ("", "")
    short = Row(f"workflows.chain-500{suffix}", f"A chain of 500 steps{where}: time for each", "µs")
    label = f"A chain of 50,000 steps{where}: time for each"
    long = Row(f"workflows.chain-50000{suffix}", label, "µs", (Times(1 / 1.5, short),))

    def run(lab: Lab) -> Readings:
        few, many = lab.scaled(500), lab.scaled(50_000)
        client = start_long_flows(lab, 2 * few + many, processes)

        def each_step(numbers: range) -> float:
            run_in_order(lab, client, "chain", numbers)
            return 1e6 * (lab.ledger.ran[numbers[-1]] - lab.ledger.ran[numbers[0]]) / (len(numbers) - 1)

        each_step(range(few))
        yield short, each_step(range(few, 2 * few))
        yield long, lambda: each_step(range(2 * few, 2 * few + many))

    return Measurement((short, long), run)


CHAT = "A chat whose step takes the whole history, 4 kB a turn: worker CPU"
PLAIN_TURN = Row("workflows.chat-plain", "The call of turn 150 as a plain task: worker CPU", "ms")
EARLY_TURN = Row("workflows.chat-10", f"{CHAT} at turn 10", "ms")
LATE_TURN = Row("workflows.chat-150", f"{CHAT} at turn 150", "ms", (Times(1, PLAIN_TURN),))


def chat(lab: Lab) -> Readings:
    late, around = lab.scaled(150), 5
    turns = late + around + 1
    client = start_long_flows(lab, 2 * turns)

    def cpu_at(turn: int) -> float:
        used = lab.ledger.due[turn - around : turn + around + 1]
        return 1000 * median(after - before for before, after in pairwise(used))

    run_in_order(lab, client, "plain-chat", range(turns))
    yield PLAIN_TURN, cpu_at(late)
    run_in_order(lab, client, "chat", range(turns, 2 * turns))
    yield EARLY_TURN, cpu_at(turns + 10)
    yield LATE_TURN, cpu_at(turns + late)


NEIGHBOUR = Row(
    "workflows.neighbour",
    "Another tenant's task, while a run's 4 children fan out to 200,000 steps: longest wait",
    "ms",
    (Under(100),),
)
PROBE_GAP, MOST_PROBES = 0.02, 50_000


def neighbour(lab: Lab) -> Readings:
    client, ledger = start_long_flows(lab, MOST_PROBES + 1), lab.ledger

    def probe(number: int) -> None:
        ledger.due[number] = time.time()
        client.enqueue(Task.json("step", {"number": number}, fair_key="small"))
        time.sleep(PROBE_GAP)

    probe(0)
    lab.wait(range(1))
    arguments = {"children": 4, "size": lab.scaled(50_000), "last": MOST_PROBES}
    client.enqueue(Task.json("import", arguments, fair_key="large"))
    for number in range(1, MOST_PROBES):
        probe(number)
        if ledger.runs[MOST_PROBES]:
            lab.wait(probes := range(1, number + 1))
            yield NEIGHBOUR, 1000 * max(ledger.ran[each] - ledger.due[each] for each in probes)
            return
    raise BenchError("The fan-out did not end.")


RESTARTS = "A run that restarts a million times"
FEW_RESTARTS = Row("workflows.restarts-memory-few", "A run that restarts 100,000 times: worker process", "MB")
RESTARTS_MEMORY = Row(
    "workflows.restarts-memory", f"{RESTARTS}: worker process", "MB", (Times(1 / 1.1, FEW_RESTARTS),)
)
RESTARTS_REDIS = Row(
    "workflows.restarts-redis-memory",
    f"{RESTARTS}: growth of its data after 100,000",
    "bytes",
    (Under(1000),),
)


def restarts(lab: Lab) -> Readings:
    few, many = lab.scaled(100_000), lab.scaled(1_000_000, least=200)
    client = start_long_flows(lab, many)
    run = client.enqueue(Task.json("loop", {"number": 0, "pauses": [few - 1, many - 1]}))

    def stored_after(count: int) -> int:
        lab.wait(range(count))
        lab.worker.until(lambda: run.steps()[-1].kind == "signal", "the run to pause")
        return sum(lab.redis.memory_usage(key, samples=0) or 0 for key in lab.redis.scan_iter())

    before = stored_after(few)
    yield FEW_RESTARTS, lab.worker_megabytes
    run.signal("go on")
    yield RESTARTS_REDIS, max(stored_after(many) - before, 0)
    yield RESTARTS_MEMORY, lab.worker_megabytes


MEASUREMENTS = [
    Measurement((CHAINS,), chains),
    Measurement((FAN_OUT,), fan_out),
    Measurement((IDLE,), idle),
    small := growth(1000),
    medium := growth(10_000, small),
    growth(100_000, medium),
    Measurement((FEW_MEMORY, WAITING_MEMORY, WAITING_CPU, WAITING_BYTES), waiting, once=True),
    long_chain(1),
    long_chain(4),
    Measurement((PLAIN_TURN, EARLY_TURN, LATE_TURN), chat),
    Measurement((NEIGHBOUR,), neighbour),
    Measurement((FEW_RESTARTS, RESTARTS_MEMORY, RESTARTS_REDIS), restarts, once=True),
]
