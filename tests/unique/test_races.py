"""Real processes race for the same keys. SOLOQ_RACE_REQUESTS=100000 gives the full size; -s, the figures."""

import json
import multiprocessing
import os
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from tests.support.servers import wait_for
from tests.unique import racers
from tests.unique.helpers import version_of

PRODUCERS, WORKERS = 8, 3
REQUESTS = int(os.environ.get("SOLOQ_RACE_REQUESTS", 2400))


def race(pool, finish, url, redis, policy):
    """Returns every request and every run."""
    finish.clear()
    try:
        working = [pool.apply_async(racers.work, (url, policy)) for _ in range(WORKERS)]
        shares = [(url, policy, range(first, REQUESTS, PRODUCERS)) for first in range(PRODUCERS)]
        ledgers = pool.starmap(racers.produce, shares, chunksize=1)
        waiting = [f"asynq:{{default}}:{state}" for state in ("pending", "active", "scheduled", "retry")]
        wait_for(lambda: not redis.exists(*waiting), "the workers to finish", timeout=150)
    finally:
        finish.set()
    return [sent for ledger in ledgers for sent in ledger], [run for w in working for run in w.get(60)]


def check_key(policy, requests, runs):
    """Two requests have a known order only if one returned before the other was made."""
    sent = {request.number: request for request in requests}
    accepted = [request for request in requests if request.outcome != "duplicate"]
    runs = sorted(runs, key=lambda run: run.start)
    done = [run for run in runs if run.succeeded]

    assert all(earlier.end <= later.start for earlier, later in pairwise(runs)), "two runs overlap"
    assert len({run.number for run in done}) == len(done), "a request ran twice"
    newest = 0
    for run in runs:
        assert sent[run.number].after >= newest, "an older request ran after a newer one"
        newest = max(newest, sent[run.number].before)

    if policy in ("latest", "debounce", "serial"):
        assert accepted == requests
        last = max(request.before for request in requests)
        assert done[-1].start > last, "no run started after the last change"
        assert sent[done[-1].number].after >= last, "the last change was missed"
    if policy in ("unique", "once_per", "serial"):
        assert {run.number for run in done} == {request.number for request in accepted}
        assert {request.id for request in requests} == {request.id for request in accepted}
    if policy == "unique":
        assert all(one.end < sent[other.number].after for one, other in pairwise(done)), "twins lived at once"
    if policy == "once_per":
        assert len(done) == 1


@pytest.mark.timeout(900)
def test_under_every_policy_no_runs_overlap_no_change_is_missed_and_no_key_is_left(url, redis):
    context = multiprocessing.get_context("spawn")
    finish, count = context.Event(), PRODUCERS + WORKERS
    pool = context.Pool(count, racers.join, (context.Barrier(count), finish))
    with pool:
        for policy in racers.POLICIES:
            redis.flushall()
            requests, runs = race(pool, finish, url, redis, policy)

            by_key = defaultdict(lambda: ([], []))
            for column, entries in enumerate((requests, runs)):
                for entry in entries:
                    by_key[entry.key][column].append(entry)
            seconds = (max(run.end for run in runs) - min(sent.before for sent in requests)) / 1e9
            outcomes = dict(Counter(request.outcome for request in requests))
            failed = sum(not run.succeeded for run in runs)
            print(
                f"{policy}: {outcomes}, {len(runs)} runs ({failed} made to fail), last after {seconds:.1f} s"
            )
            assert (len(requests), len(by_key)) == (REQUESTS, racers.KEYS)
            for entries in by_key.values():
                check_key(policy, *entries)
            left = [redis.keys(f"*}}:{kind}") for kind in ("t:*", "keys", "line*", "unique:*")]
            assert not any(left), policy


STAMPEDE = """
import json, multiprocessing, sys
from soloq import Client, DuplicateTaskError, Task, Unique

def enqueue(version):
    client.ping()
    start_line.wait(120)
    try:
        task = Task.json("edit", {"user": 1, "version": version}, unique=Unique(by="user"))
        return "won", client.enqueue(task).id
    except DuplicateTaskError as error:
        return "refused", error.task_id

client, context = Client(sys.argv[1]), multiprocessing.get_context("fork")
start_line = context.Barrier(50)
with context.Pool(50) as pool:
    print(json.dumps(pool.map(enqueue, range(50), chunksize=1)))
"""


def test_of_fifty_processes_one_wins_and_the_others_are_told_which(url, client):
    answers = json.loads(subprocess.check_output([sys.executable, "-c", STAMPEDE, url]))

    ((version, winner),) = [(index, id) for index, (verdict, id) in enumerate(answers) if verdict == "won"]
    assert {id for _, id in answers} == {winner}
    assert version_of(client.handle(winner).info()) == version
