import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.supervisor.command import ROOT, alive, send
from tests.support.servers import wait_for


def status_in_heartbeat(redis, status):
    return any(status in redis.get(key) for key in redis.keys("asynq:servers:*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_stop_lets_running_tasks_finish_and_takes_no_more(scene, redis, number):
    worker = scene.start()
    running = scene.running("deaf")
    family = worker.children("")
    # A service manager may signal every process. That is still one stop.
    send([*family, worker.pid], number) if number == signal.SIGTERM else worker.signal(number)
    wait_for(lambda: worker.records("waiting up to"), "the drain")
    late = scene.enqueue("quick")
    scene.release()
    assert worker.wait() == 0
    assert (running.info().state, late.info().state) == ("completed", "pending")
    assert len(scene.pids("closed")) == 1
    assert not alive(family)
    assert redis.keys("asynq:servers*") == []


@pytest.mark.parametrize("type", ["deaf", "hold the lock"])
def test_after_the_shutdown_timeout_tasks_are_killed_and_put_back_with_no_retry_spent(scene, type):
    worker = scene.start("--shutdown-timeout=0")
    tasks = [scene.running("polite"), scene.running(type)]
    assert worker.stop() == 0
    assert not alive(scene.pids("start polite"))
    assert [(task.info().state, task.info().retried) for task in tasks] == [("pending", 0)] * 2


def test_a_second_signal_ends_the_wait(scene):
    worker = scene.start("--shutdown-timeout=3600")
    task = scene.running("polite")
    wait_for(lambda: worker.signal(signal.SIGTERM) or worker.process.poll() is not None, "the exit")
    assert worker.wait() == 0
    assert (task.info().state, task.info().retried) == ("pending", 0)


def test_tstp_takes_no_more_tasks_and_stays_alive_until_term(scene, redis):
    worker = scene.start()
    running = scene.running("deaf")
    worker.signal(signal.SIGTSTP)
    wait_for(lambda: status_in_heartbeat(redis, b"stopped"), "the worker to be quiet")
    wait_for(lambda: not redis.info("clients")["blocked_clients"], "its last wait for a task to end")
    late = scene.enqueue("quick")
    scene.release()
    scene.reaches(running, "completed")
    assert worker.serving()
    assert worker.stop() == 0
    assert late.info().state == "pending"


def test_ctrl_c_in_a_terminal_drains_and_spares_a_running_handler(scene):
    terminal, its_end = pty.openpty()
    take_terminal = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"
    command = [sys.executable, "-m", "soloq", "worker", "tests.supervisor.app"]
    with subprocess.Popen(
        [sys.executable, "-c", take_terminal, *command], stdin=its_end, cwd=ROOT, env=os.environ | scene.env
    ) as process:
        try:
            task = scene.running("until stopping")
            os.write(terminal, b"\x03")
            assert process.wait(30) == 0
            shown = os.read(terminal, 1 << 16)
        finally:
            process.kill()
            os.close(terminal)
            os.close(its_end)
    assert task.info().state == "completed"
    assert b"stopping" in shown
    assert b"Traceback" not in shown
