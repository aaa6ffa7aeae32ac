"""Handlers that will not stop."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from soloq import Task
from soloq.supervisor import stuck
from tests.supervisor.command import alive, send
from tests.support.servers import wait_for


def test_a_process_with_a_stuck_thread_is_drained_and_killed_and_only_that_task_is_charged(scene):
    scene.start("--kill-after=0.1")
    neighbour = scene.running("until stopping")
    task = scene.running("deaf", timeout=0.1, unique=True)
    info = scene.reaches(task, "retry")
    assert not alive(scene.pids("start deaf"))
    assert info.retried == 1
    assert info.last_error.startswith("TaskTimeoutError")
    assert "in deaf" in info.traceback
    assert info.next_process_at.timestamp() - info.last_failed_at.timestamp() > 3000
    assert (neighbour.info().state, neighbour.info().retried) == ("completed", 0)
    scene.reaches(scene.enqueue("quick"), "completed")


@pytest.mark.parametrize(("type", "place"), [("wait for a thread", "deaf"), ("swallow cancels", "swallow")])
def test_the_stack_of_a_stuck_async_handler_is_stored(scene, type, place):
    scene.start("--kill-after=0.1")
    traceback = scene.reaches(scene.enqueue(type, timeout=0.3), "retry").traceback
    assert f"in {place}" in traceback
    assert "runner.py" not in traceback


def test_a_time_out_leads_to_a_kill_even_with_the_interpreter_lock_held(scene):
    scene.start("--kill-after=0.1", "--shutdown-timeout=0")
    neighbour = scene.running("polite")
    task = scene.running("hold the lock", timeout=0.3, max_retry=0)
    scene.noted("archived hold the lock TaskTimeoutError")
    assert task.info().last_error.startswith("TaskTimeoutError: the attempt ran past its time limit of 0.3")
    scene.noted("start polite", 2)
    assert neighbour.info().retried == 0


@pytest.mark.parametrize("type", ["deaf", "hold the lock"])
def test_a_cancel_leads_to_a_kill_and_frees_the_key(scene, type):
    scene.start("--kill-after=0.1")
    task = scene.running(type, unique=True)
    assert task.cancel()
    scene.noted(f"archived {type} TaskCancelledError")
    assert not alive(scene.pids(f"start {type}"))
    assert task.info().state == "archived"
    assert scene.enqueue(type, unique=True, delay=3600).outcome == "created"


def test_runs_whose_outcomes_a_killed_process_hands_over_go_on_from_them(scene):
    run, failing = scene.enqueue("workflow"), scene.enqueue("failing workflow")
    scene.enqueue("block the loop", timeout=0.3)
    scene.start("--kill-after=0", "--shutdown-timeout=0")
    assert scene.reaches(run, "completed").result == b"42"
    assert scene.reaches(failing, "archived").last_error == "ValueError: on purpose"


def test_behind_a_blocked_loop_only_the_task_that_blocks_it_is_charged(scene):
    scene.enqueue("polite", timeout=0.7)
    task = scene.enqueue("block the loop", timeout=1)
    scene.start("--kill-after=0", "--shutdown-timeout=0")
    info = scene.reaches(task, "retry")
    assert info.retried == 1
    assert "in block_the_loop" in info.traceback
    # As a retry it would wait an hour.
    scene.noted("start polite", 2)


def test_a_handler_that_stops_within_the_grace_keeps_its_process(scene):
    worker = scene.start()
    task = scene.running("deaf")
    assert task.cancel()
    scene.release()
    assert scene.noted("end deaf") == worker.serving()
    scene.enqueue("quick")
    assert scene.noted("end quick") == scene.pids("end deaf")


def test_a_task_that_is_claimed_long_after_its_deadline_gets_the_whole_grace(client, hand, advance):
    client.enqueue(Task("t"), deadline=datetime.now(UTC) + timedelta(hours=1))
    advance(3 * 3600)
    # The monitor's thread can see it before the event loop has refused to start it.
    held = hand.claim()
    assert stuck.overdue(held, kill_after=3600) == []
    assert stuck.overdue(held, kill_after=0) == held != []


def test_an_error_hook_that_hangs_does_not_keep_its_task_for_ever(scene):
    scene.start("--kill-after=0")
    info = scene.reaches(scene.enqueue("fail", "hang the hook", timeout=1), "retry")
    assert (info.retried, info.last_error) == (1, "ValueError: hang the hook")


@pytest.mark.parametrize(
    ("culprit", "complaint"),
    [("deaf", "something other than a task blocks"), ("hold_the_lock", "holds no task and is hung")],
)
def test_a_process_that_hangs_with_no_task_is_replaced(scene, culprit, complaint):
    worker = scene.start("--kill-after=0", "--lease=1")
    scene.reaches(scene.enqueue("leave behind", culprit), "completed")
    hung = scene.pids("start leave behind")
    send(hung, signal.SIGUSR1)
    wait_for(lambda: worker.records(complaint), "the complaint")
    wait_for(lambda: not alive(hung), "the process to be killed")
    scene.reaches(scene.enqueue("quick"), "completed")
