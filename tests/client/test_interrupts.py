"""Ctrl-C or an alarm can raise an exception at any point. The client must work afterwards."""

import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import soloq
from soloq import Client, OutcomeUnknownError, ResultTimeoutError, StoreUnavailableError, Task
from soloq.store.connection.combiner import Combiner
from tests.support.servers import wait_for

SOURCE = soloq.__path__[0]
# An exception that is raised inside a finaliser is only reported.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Interrupt(BaseException):
    pass


def interrupted_at(step, call, unit="line"):
    """Raise before the `step`th line or opcode of soloq's that `call` runs. False if it has fewer."""
    steps, struck = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        frame.f_trace_opcodes = unit == "opcode"
        if event == unit and next(steps) == step:
            struck.append(step)
            raise Interrupt
        return trace

    # An interrupt as an `except` block ends leaves its error being handled. A generator keeps that to itself.
    def run():
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            with suppress(Interrupt):
                call()
        finally:
            sys.settrace(before)
        yield bool(struck)

    return next(run())


def in_time(call):
    """On another thread, which gets no special treatment as the interrupted one might."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(20)
    assert results, "the call hangs or fails"
    return results[0]


def check_usable(client, redis, name):
    """The reply must be this request's own, and the task really stored."""
    assert in_time(lambda: client.enqueue(Task("t", task_id=name))).outcome == "created"
    assert client.enqueue(Task("t", task_id=name, if_duplicate="return")).outcome == "id_conflict"
    assert redis.exists(f"asynq:{{default}}:t:{name}")


@pytest.fixture(autouse=True)
def _no_healing_by_time(monkeypatch):
    monkeypatch.setattr("soloq.client.batching._JOINABLE_FOR", 600)


def test_an_enqueue_is_interrupted_at_every_opcode(client, redis):
    client.enqueue(Task("t"))
    for step in itertools.count():
        if not interrupted_at(step, lambda: client.enqueue(Task("t")), "opcode"):
            break
        check_usable(client, redis, f"after{step}")
    assert step > 500


def test_a_first_enqueue_is_interrupted_at_every_line(url, redis):
    for step in itertools.count():
        with Client(url) as client:
            if not interrupted_at(step, lambda: client.enqueue(Task("t"))):
                break
            check_usable(client, redis, f"after{step}")
    assert step > 200


def test_a_bulk_enqueue_is_interrupted_at_every_line(client, redis, monkeypatch):
    monkeypatch.setattr("soloq.client.bulk.MAX_BATCH", 2)
    client.enqueue(Task("t"))
    for step in itertools.count():
        if not interrupted_at(step, lambda: client.enqueue_many(Task("t") for _ in range(5))):
            break
        check_usable(client, redis, f"after{step}")
    assert step > 200


def test_a_wait_for_a_result_is_interrupted_at_every_line(url, redis):
    client = Client(url)
    handle = client.enqueue(Task("t"), retention=60)

    def wait():
        with suppress(ResultTimeoutError):
            handle.result(timeout=0)

    for step in itertools.count():
        if not interrupted_at(step, wait):
            break
        heard = threading.Event()
        stop = client.store.session.subscriber.listen(f"asynq:{step}", lambda _, heard=heard: heard.set())
        assert heard.wait(20)
        stop()
        assert in_time(handle.info).id == handle.id
    assert step > 100
    client.store.session.subscriber.subscriptions.clear()
    client.close()


def test_a_thread_that_waits_and_then_sends_for_others_is_interrupted_at_every_opcode():
    def scene(step):
        sent, gate, ended = [], threading.Event(), threading.Event()

        def call(_, items):
            if items == ["first"]:
                gate.wait(30)
            sent.extend(items)
            return items

        def run_after_the_victim(item):
            wait_for(lambda: combiner._waiting or ended.is_set(), "the victim to wait")
            return combiner.run("key", item)

        def open_the_gate():
            wait_for(lambda: len(combiner._waiting) == 3 or ended.is_set(), "all to wait")
            gate.set()

        combiner = Combiner(call, lambda _: OutcomeUnknownError(), width=1, patience=600)
        first = pool.submit(combiner.run, "key", "first")
        wait_for(lambda: combiner.senders, "the first call")
        others = {item: pool.submit(run_after_the_victim, item) for item in "ab"}
        pool.submit(open_the_gate)
        struck = interrupted_at(step, lambda: combiner.run("key", "victim"), "opcode")
        ended.set()
        assert first.result(20) == "first"
        for item, other in others.items():
            assert isinstance(other.exception(20), OutcomeUnknownError) or (other.result() == item in sent)
        assert in_time(lambda: combiner.run("key", "last")) == "last"
        assert len(sent) == len(set(sent))
        return struck

    pool = ThreadPoolExecutor(4)
    try:
        assert next(step for step in itertools.count() if not scene(step)) > 300
    finally:
        pool.shutdown(wait=False)


def test_a_silent_server_is_not_taken_for_an_alarm(proxy):
    with proxy.held(), Client(proxy.url, redis_timeout=0.2) as client, pytest.raises(StoreUnavailableError):
        client.enqueue(Task("t"))


def test_an_alarms_own_timeout_error_reaches_the_caller(remote, proxy, redis):
    def alarm(*_):
        raise TimeoutError("the alarm")

    def ring():
        lost.wait(30)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    lost, before = proxy.drop_next_reply(b"marked", cut=False), signal.signal(signal.SIGUSR1, alarm)
    try:
        threading.Thread(target=ring).start()
        with pytest.raises(TimeoutError, match="the alarm"):
            remote.client.enqueue(Task("t", b"marked"))
    finally:
        signal.signal(signal.SIGUSR1, before)
    check_usable(remote.client, redis, "after")


def test_an_interrupt_while_a_request_is_packed_does_not_crash_the_process():
    program = """
import signal
from soloq.store.connection.endpoint import pack

def interrupt(*_):
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
for _ in range(50):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while True:
            pack([("WAIT", *[1, 0.5] * 500)])
    except KeyboardInterrupt:
        pass
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
