"""A process that cannot renew is dead before the lease of a task with a key ends."""

import signal
import time

import pytest

from soloq import Client, Task, Unique
from soloq.supervisor.protocol import REPORT_EVERY
from tests.supervisor.command import alive
from tests.support.clock import server_clock
from tests.support.servers import RedisServer, wait_for

LEASES = "asynq:{default}:lease"

pytestmark = pytest.mark.long


@pytest.mark.parametrize("type", ["deaf", "hold the lock"])
def test_a_handler_that_will_not_stop_is_killed_before_its_lease_ends(scene, proxy, redis, type):
    scene.start("--lease=3", SOLOQ_URL=proxy.url).serving()
    task = scene.running(type, unique=Unique.serial())
    (pid,) = scene.pids(f"start {type}")
    with proxy.partitioned():
        began = time.monotonic()
        while time.time() < redis.zscore(LEASES, task.id) and alive([pid]):
            time.sleep(0.01)
        assert not alive([pid])
        assert time.monotonic() - began > 2 * 3


def test_reports_that_a_stalled_supervisor_reads_late_do_not_delay_the_kill(scene, proxy, redis):
    worker = scene.start("--lease=3", SOLOQ_URL=proxy.url)
    (pid,) = worker.serving()
    worker.signal(signal.SIGSTOP)
    # One report goes unread, and the process is silent before it can tell of the next task.
    time.sleep(2 * REPORT_EVERY)
    task = scene.running("hold the lock", unique=Unique.serial())
    with proxy.partitioned():
        wait_for(lambda: redis.zscore(LEASES, task.id) < time.time() + 6, "a third of the lease")
        worker.signal(signal.SIGCONT)
        wait_for(lambda: not alive([pid]) or redis.zscore(LEASES, task.id) < time.time(), "the kill")
        assert not alive([pid])


def test_a_partition_kills_no_process_that_holds_only_plain_tasks(scene, proxy):
    scene.start("--lease=1", SOLOQ_URL=proxy.url)
    task = scene.running("deaf")
    with proxy.partitioned():
        time.sleep(3.2)
    scene.release()
    assert scene.reaches(task, "completed").retried == 0
    assert len(scene.pids("start deaf")) == 1


def test_renewals_by_the_supervisor_count_once_the_process_goes_on(scene, proxy, redis):
    worker = scene.start("--lease=1.5", SOLOQ_URL=proxy.url)
    neighbour = scene.running("polite", unique=True)
    scene.running("hold the lock", unique=True)
    first = redis.zscore(LEASES, neighbour.id)
    wait_for(lambda: redis.zscore(LEASES, neighbour.id) > first + 4.5, "a whole lease of renewals")
    with proxy.partitioned():
        scene.release_the_lock()
        scene.noted("end hold the lock")
        time.sleep(1)
    scene.release()
    scene.reaches(neighbour, "completed")
    assert (len(scene.pids("start polite")), worker.records("could not be renewed")) == (1, [])


def test_a_clock_step_does_not_time_out_the_task_of_a_silent_process(scene, tmp_path):
    with server_clock(tmp_path) as clock, RedisServer(tmp_path) as server, Client(server.url) as client:
        worker, redis = scene.start("--lease=2", "--kill-after=0", SOLOQ_URL=server.url), server.client()
        task = client.enqueue(Task("hold the lock"), retention=60)
        scene.noted("start hold the lock")
        clock.step(3600)
        wait_for(
            lambda: (redis.zscore(LEASES, task.id) or 1e99) > time.time() + 3600, "the supervisor to renew"
        )
        time.sleep(0.4)
        assert worker.records("is killed") == []
        scene.release_the_lock()
        assert scene.reaches(task, "completed").retried == 0
        worker.kill()
