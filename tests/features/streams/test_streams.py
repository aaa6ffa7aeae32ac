"""The streams of plain tasks: order, cursors, retries, endings and bounds."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from soloq import (
    CursorExpiredError,
    PayloadError,
    ResultTimeoutError,
    RevokeTask,
    SkipRetry,
    Task,
    TaskNotFoundError,
    Unique,
    UsageError,
    current,
)
from soloq.features.streams import service
from soloq.features.streams import store as streams
from soloq.store.constants import STREAM_KEPT_ENDED, STREAM_KEPT_IDLE, STREAM_MAX_BYTES, STREAM_MAX_EVENTS
from tests.support.servers import wait_for
from tests.support.workers import serving

SUCCEEDED = ("end", "succeeded")


def seen(events):
    return [event.value if event.kind == "data" else (event.kind, event.value) for event in events]


def write(hand, attempt, first, *values):
    batch = streams.Batch(attempt.raw_id, attempt.token, first, [b"%d" % value for value in values])
    return hand.store.run(streams.write(hand.store, hand.queue, hand.worker, [batch]))[0][0]


@pytest.fixture
def say(app):
    @app.task
    def say(*values) -> None:
        for value in values:
            current().emit(value)

    return say


def test_a_reader_gets_the_events_in_order_and_goes_on_after_any_cursor(say, kit):
    handle = say.enqueue("a", {"b": [1]}, None, "line\nbreak: é")
    kit.drain()
    events = list(handle.stream())
    assert seen(events) == ["a", {"b": [1]}, None, "line\nbreak: é", SUCCEEDED]
    assert {event.task_id for event in events} == {handle.id}
    for place, event in enumerate(events, 1):
        assert list(handle.stream(after=event.cursor)) == events[place:]
    assert list(handle.stream(after="")) == events


@pytest.mark.parametrize("kind", ["def", "async", "blocking async"])
def test_an_event_arrives_while_its_task_still_runs(app, kind):
    got_first = threading.Event()

    def talk():
        current().emit(1)
        assert got_first.wait(30)
        current().emit(2)

    async def atalk():
        await asyncio.to_thread(talk) if kind == "async" else talk()

    handle, events = app.task(talk if kind == "def" else atalk).enqueue(), []
    with serving(app):
        for event in handle.stream(timeout=30):
            events.append(event)
            got_first.set()
    assert seen(events) == [1, 2, SUCCEEDED]


def test_values_are_read_as_a_type(app, kit):
    @dataclass
    class Token:
        text: str

    @app.task
    def talk():
        current().emit(Token("hi"))
        current().emit(7)

    handle = talk.enqueue()
    kit.drain()
    events = handle.stream(type=Token)
    assert next(events).value == Token("hi")
    with pytest.raises(PayloadError, match=r"cursor '.*-2' does not fit"):
        next(events)


def test_bad_input_is_refused_at_once(app, say, kit):
    handle = say.enqueue()
    for options in {"after": "7"}, {"after": 7}, {"after": "1-" + "9" * 99}, {"timeout": -1}:
        with pytest.raises(UsageError):
            handle.stream(**options)
    for value in object(), float("nan"), "x" * 2**20:
        with pytest.raises(PayloadError):
            say(value)
    with pytest.raises(ResultTimeoutError, match="emitted nothing"):
        next(handle.stream(timeout=0.01))
    with pytest.raises(CursorExpiredError):
        next(handle.stream(after="1-1"))
    with pytest.raises(TaskNotFoundError):
        next(say.handle("nobody").stream())


def test_a_retry_is_marked_only_if_an_earlier_attempt_had_emitted(app, kit):
    @app.task(retry_delay=0)
    def flaky():
        if current().retried:
            current().emit(current().retried)
        assert current().retried == 2

    handle = flaky.enqueue()
    kit.run_for(1, raises=False)
    assert seen(handle.stream()) == [1, ("retry", None), 2, SUCCEEDED]


@pytest.mark.parametrize("emits", [True, False])
@pytest.mark.parametrize(
    ("how", "outcome"),
    [
        (None, "succeeded"),
        (SkipRetry, "failed"),
        (RevokeTask, "deleted"),
        ("cancel_task", "cancelled"),
        ("archive_task", "failed"),
        ("delete_task", "deleted"),
    ],
)
def test_every_ending_reaches_a_reader(app, kit, how, outcome, emits):
    @app.task(retry_delay=60)
    def end():
        if emits:
            current().emit(1)
        if how:
            raise ValueError if isinstance(how, str) else how

    handle = end.enqueue()
    with pytest.raises(ResultTimeoutError):
        next(handle.stream(timeout=0))
    kit.drain(raises=False)
    if isinstance(how, str):
        getattr(app.inspector, how)("default", handle.id)
    assert seen(handle.stream()) == [1] * emits + [("end", outcome)]


def test_a_stream_outlives_its_task_for_a_while_and_a_kept_task_still_tells_its_end(say, kit, redis):
    gone, kept, silent = say.enqueue(1), *[say.using(retention=9999).enqueue(*args) for args in ([1], [])]
    kit.drain()
    kit.advance(STREAM_KEPT_ENDED - 30)
    assert seen(gone.stream()) == [1, SUCCEEDED]
    first, end = kept.stream()
    kit.advance(31)
    assert redis.keys("*stream*") == []
    with pytest.raises(TaskNotFoundError):
        next(gone.stream())
    assert list(kept.stream()) == list(kept.stream(after=first.cursor)) == [end]
    (end,) = silent.stream()
    assert (end.value, list(silent.stream(after=end.cursor))) == ("succeeded", [])


def test_a_cursor_survives_the_expiry_of_an_idle_stream(client, hand, advance):
    handle = client.enqueue(Task("t"))
    (attempt,) = hand.claim()
    write(hand, attempt, 0, 1, 2)
    first, second = handle.stream(follow=False)
    advance(STREAM_KEPT_IDLE + 1)
    write(hand, attempt, 2, 3)
    assert seen(handle.stream(after=second.cursor, follow=False)) == [3]
    with pytest.raises(CursorExpiredError):
        next(handle.stream(after=first.cursor))


def test_a_task_that_runs_again_or_reuses_an_id_starts_a_new_stretch(app, say, kit):
    handle = say.using(task_id="x").enqueue(1)
    kit.drain()
    first, end = handle.stream()
    say.using(task_id="x").enqueue(2).cancel()
    assert seen(handle.stream()) == [("end", "cancelled")]
    app.inspector.run_task("default", "x")
    assert list(handle.stream(follow=False)) == []
    kit.drain()
    assert seen(handle.stream()) == seen(handle.stream(after=end.cursor)) == [2, SUCCEEDED]
    assert list(handle.stream(after=first.cursor)) == [end]


def test_a_reader_follows_a_task_that_is_merged_into_another(app, kit, hand):
    @app.task(unique=Unique.latest(by="key"))
    def work(key: int, version: int) -> None:
        current().emit(version)

    work.enqueue(1, 1)
    (attempt,) = hand.claim()
    follow_up = work.enqueue(1, 2)
    with pytest.raises(ResultTimeoutError):
        next(follow_up.stream(timeout=0))
    hand.retry(attempt, 0)
    kit.run_for(1)
    assert seen(follow_up.stream()) == [2, SUCCEEDED]


def test_a_resend_adds_nothing_and_nor_does_an_attempt_that_lost_its_lease(client, hand):
    handle = client.enqueue(Task("t"))
    (old,) = hand.claim()
    assert [write(hand, old, 0, 1), write(hand, old, 0, 1, 2), write(hand, old, 0, 1)] == ["stored"] * 3
    hand.crash()
    assert write(hand, old, 2, 3) == "lost"
    (new,) = hand.claim()
    assert [write(hand, new, 0, 10), write(hand, old, 2, 3), write(hand, new, 0, 10)] == [
        "stored",
        "lost",
        "stored",
    ]
    hand.settle(new)
    assert seen(handle.stream()) == [1, 2, ("retry", None), 10, SUCCEEDED]


def test_a_lost_reply_and_a_cut_connection_lose_and_repeat_nothing(remote, proxy):
    @remote.task
    def talk():
        for number in range(50):
            if number == 10:
                proxy.drop_next_reply(b'"word 10"')
            current().emit(f"word {number}")

    handle, events = talk.enqueue(), []
    with serving(remote):
        for event in handle.stream(timeout=30):
            events.append(event)
            if len(events) == 1:
                proxy.cut()
    assert seen(events) == [f"word {number}" for number in range(50)] + [SUCCEEDED]


@pytest.mark.parametrize(("count", "size"), [(2 * STREAM_MAX_EVENTS + 5, 1), (20, 10**6)])
def test_only_the_newest_are_kept_and_a_cursor_before_them_raises(app, kit, count, size):
    @app.task
    def flood():
        for number in range(count):
            current().emit([number, "x" * size])

    handle = flood.enqueue()
    kit.drain()
    *events, end = handle.stream()
    kept = min(STREAM_MAX_EVENTS - 1, STREAM_MAX_BYTES // size)
    assert [event.value[0] for event in events] == list(range(count - kept, count))
    epoch = end.cursor.partition("-")[0]
    assert next(handle.stream(after=f"{epoch}-{count - kept}")) == events[0]
    with pytest.raises(CursorExpiredError, match="without after="):
        next(handle.stream(after=f"{epoch}-{count - kept - 1}"))


def test_in_an_outage_a_handler_goes_on_with_bounded_memory_and_readers_learn_of_the_gap(
    remote, proxy, monkeypatch
):
    monkeypatch.setattr(service, "STREAM_MAX_EVENTS", 5)
    monkeypatch.setattr(service, "_LONGEST_BLOCK", 0.01)
    cursors = []

    @remote.task
    def talk():
        current().emit("before")
        cursors.append(next(talk.handle(current().id).stream()).cursor)
        with proxy.held():
            for number in range(100):
                current().emit(number)

    handle = talk.using(retention=60).enqueue()
    with serving(remote):
        handle.result(30)
    assert seen(handle.stream()) == [95, 96, 97, 98, 99, SUCCEEDED]
    with pytest.raises(CursorExpiredError):
        next(handle.stream(after=cursors[0]))


def test_a_full_redis_drops_events_so_that_the_task_can_end(app, kit, redis):
    cursors = []

    @app.task
    def talk():
        current().emit("before")
        cursors.append(next(talk.handle(current().id).stream()).cursor)
        redis.config_set("maxmemory", 1)
        current().emit("no room")

    handle = talk.enqueue()
    try:
        assert kit.drain() == 1
    finally:
        redis.config_set("maxmemory", 0)
    assert seen(handle.stream()) == [SUCCEEDED]
    with pytest.raises(CursorExpiredError):
        next(handle.stream(after=cursors[0]))


def test_a_task_that_gos_tools_archive_ends_its_stream(client, hand, redis):
    handle = client.enqueue(Task("t"))
    (attempt,) = hand.claim()
    write(hand, attempt, 0, 1)
    hand.retry(attempt)
    redis.delete("asynq:{default}:retry", "asynq:{default}:due")
    redis.zadd("asynq:{default}:archived", {handle.id: 1})
    redis.hset(f"asynq:{{default}}:t:{handle.id}", "state", "archived")
    assert seen(handle.stream()) == [1, ("end", "failed")]


def test_many_readers_share_a_few_connections(app, say, remote, proxy, kit):
    ids = [say.enqueue(number).id for number in range(300)]
    handles = [remote.client.handle(id) for id in ids]

    async def read(handle):
        return seen([event async for event in handle.astream()])

    async def read_all():
        return await asyncio.gather(*map(read, handles[40:]))

    with ThreadPoolExecutor(41) as pool:
        blocking = [pool.submit(lambda handle: seen(handle.stream()), handle) for handle in handles[:40]]
        waiting = pool.submit(asyncio.run, read_all())
        subscriptions = remote.client.store.session.subscriber.subscriptions
        wait_for(lambda: len(subscriptions) == len(ids), "all readers to wait")
        with serving(app):
            got = [each.result(60) for each in blocking] + waiting.result(60)
    assert got == [[number, SUCCEEDED] for number in range(300)]
    # Usually 17: eight for the threads, eight for the event loop, and one for pub/sub. A stall adds some.
    assert proxy.connections < len(blocking)
    assert not subscriptions
