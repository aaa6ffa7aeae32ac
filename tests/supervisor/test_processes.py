"""Starting, replacing and outliving worker processes."""

import signal
import sys
from pathlib import Path

import click
import pytest

from soloq.cli.worker import _read_size
from tests.supervisor.command import alive, send
from tests.support.servers import wait_for

LEASE = "asynq:{default}:lease"


def test_a_dead_process_is_replaced_and_its_task_recovered_without_waiting_for_the_lease(scene, redis):
    worker = scene.start()
    task = scene.running("deaf")
    (first,) = worker.serving()
    # Only the supervisor can end a lease this long.
    send([first], signal.SIGSTOP)
    redis.zincrby(LEASE, 3600, task.id)
    send([first], signal.SIGKILL)
    assert scene.noted("start deaf", 2)[1] != first
    scene.release()
    info = scene.reaches(task, "completed")
    assert (info.retried, info.last_error) == (1, "soloq: the task's worker process was killed by SIGKILL")
    assert [failure.worker.rpartition(":")[2] for failure in info.failures] == [str(first)]


def test_a_task_that_always_kills_its_process_is_archived_and_the_hook_hears_of_it(scene):
    fatal, other = scene.enqueue("die", max_retry=1), scene.enqueue("quick")
    scene.start("--concurrency=1")
    scene.noted("archived die LeaseExpiredError")
    assert len(scene.pids("start die")) == 2
    assert len(scene.pids("archived die LeaseExpiredError")) == 1
    assert (fatal.info().state, other.info().state) == ("archived", "completed")


@pytest.mark.long
def test_a_process_that_keeps_failing_is_restarted_after_longer_and_longer_pauses(scene):
    worker = scene.start()
    pids = worker.serving()
    (scene.folder / "broken").touch()
    send(pids, signal.SIGKILL)
    wait_for(lambda: worker.records("starts in 0.5 s"), "a second pause")
    (scene.folder / "broken").unlink()
    assert "the database is away" in worker.records("starts in 0.25 s")[0]["message"]
    scene.reaches(scene.enqueue("quick"), "completed")


def test_a_process_is_replaced_after_its_most_tasks(scene):
    for _ in range(5):
        scene.enqueue("quick")
    assert scene.start("--burst", "--max-tasks-per-process=2").wait() == 0
    pids = scene.pids("end quick")
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [2, 2, 1]
    assert len(scene.pids("closed")) == 3


def test_a_process_that_has_grown_too_large_finishes_its_tasks_and_is_replaced(scene):
    worker = scene.start("--max-memory-per-process=200MB", "--shutdown-timeout=0")
    scene.reaches(scene.enqueue("quick"), "completed")
    waiting = scene.running("polite")
    scene.reaches(scene.enqueue("leak"), "completed")
    assert worker.records("past its limit of 200 MB")
    scene.release()
    assert scene.reaches(waiting, "completed").retried == 0
    (first,) = scene.noted("closed")
    scene.enqueue("quick")
    assert scene.pids("start polite") == [first]
    assert scene.noted("end quick", 2)[0] == first != scene.pids("end quick")[1]


@pytest.mark.parametrize(
    ("given", "size"),
    [("500MB", 500_000_000), ("512Mi", 2**29), ("1.5 gib", 3 * 2**29), ("200000KiB", 204_800_000)],
)
def test_a_size_is_read_as_people_write_it(given, size):
    assert _read_size(None, None, given) == size


@pytest.mark.parametrize("given", ["500", "0MB", "500KB", "-1GB", "much", ""])
def test_a_size_without_a_unit_or_too_small_is_refused(given):
    with pytest.raises(click.BadParameter, match="500MB"):
        _read_size(None, None, given)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_supervisor_loads_the_redis_library_only_once_a_process_has_died(scene):
    worker = scene.start()
    scene.reaches(scene.enqueue("quick"), "completed")
    libraries = Path(f"/proc/{worker.process.pid}/maps")
    assert "hiredis" not in libraries.read_text()
    send(worker.serving(), signal.SIGKILL)
    wait_for(lambda: "hiredis" in libraries.read_text(), "the supervisor to turn to Redis")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it takes the interpreter lock")
def test_nothing_outlives_a_killed_supervisor_though_the_interpreter_lock_is_held(scene):
    worker = scene.start()
    scene.running("leave a subprocess")
    subprocess = wait_for(lambda: [text for _, text in scene.notes() if text.startswith("subp")], "a note")
    family = [*worker.children(""), int(subprocess[0].split()[1])]
    assert len(alive(family)) == 2
    worker.process.kill()
    wait_for(lambda: not alive(family), "all of them to die")


def test_the_subprocesses_of_a_dead_process_die_with_it(scene):
    worker = scene.start()
    scene.running("leave a subprocess", max_retry=0)
    subprocess = wait_for(lambda: [text for _, text in scene.notes() if text.startswith("subp")], "a note")
    send(worker.serving(), signal.SIGKILL)
    wait_for(lambda: not alive([int(subprocess[0].split()[1])]), "the subprocess to die")


def test_handlers_may_use_subprocesses_and_multiprocessing(scene):
    worker = scene.start()
    for method in "fork", "spawn", "forkserver":
        scene.reaches(scene.enqueue("pool", method), "completed")
        assert scene.pids(f"sum {method} 7") == worker.serving()
    assert scene.pids("closed") == []


def test_a_process_that_a_handler_ends_just_after_its_fork_does_end(scene):
    worker = scene.start()
    scene.reaches(scene.enqueue("end at once"), "completed")
    assert scene.pids(f"ended by {-signal.SIGTERM}") == worker.serving() * 10


@pytest.mark.parametrize("type", ["hold the lock", "block the loop"])
def test_leases_are_renewed_while_a_handler_keeps_its_process_to_itself(scene, redis, type):
    scene.start("--kill-after=0")
    tasks = [scene.running("polite"), scene.running(type)]
    # As if most of the lease had passed.
    nearly_over = redis.time()[0] + 7.5
    redis.zadd(LEASE, {task.id: nearly_over for task in tasks})
    wait_for(lambda: redis.zcount(LEASE, nearly_over + 7, "inf") == 2, "the leases' renewal")
    scene.release()
    if type == "hold the lock":
        scene.release_the_lock()
    assert [scene.reaches(task, "completed").retried for task in tasks] == [0, 0]
    assert len(scene.pids("start polite") + scene.pids(f"start {type}")) == 2


def test_a_frozen_process_is_killed_and_its_task_runs_elsewhere(scene):
    worker = scene.start("--kill-after=0.3")
    scene.running("deaf")
    frozen = worker.serving()
    send(frozen, signal.SIGSTOP)
    scene.noted("start deaf", 2)
    assert not alive(frozen)
