"""The stream of a workflow's run: its steps' events, from any queue and depth."""

import asyncio

import pytest

from soloq import Unique, current, flow
from soloq.features.streams import store as streams
from tests.features.streams.test_streams import SUCCEEDED, seen, write
from tests.support import audit
from tests.support.servers import ClusterSet
from tests.support.workers import Hand, serving


def declare(app, step_queue, child_queue):
    @app.task(queue=step_queue, retry_delay=0)
    async def say(word: str, fails_once: bool = False) -> None:
        current().emit(word)
        assert current().retried or not fails_once

    @app.workflow(queue=child_queue)
    async def child() -> None:
        flow.emit("child")
        await say.run("deep")
        await say.using(queue="default").run("back")
        current().emit("child ends")

    @app.workflow(retention=60)
    async def run() -> None:
        flow.emit("run")
        await say.run("one")
        await say.using(task_id="chosen").run("two", fails_once=True)
        await child.run()
        await say.using(unique=Unique()).run("three")
        flow.emit("run ends")

    first = "run", "one", "two", ("retry", None), "two"
    return run, [*first, "child", "deep", "back", "child ends", "three", "run ends", SUCCEEDED]


@pytest.mark.parametrize("child_queue", ["default", "third", "other"])
@pytest.mark.parametrize("step_queue", ["default", "other"])
def test_the_events_of_steps_go_to_the_outermost_run(app, kit, redis, step_queue, child_queue):
    run, expected = declare(app, step_queue, child_queue)
    handle = run.enqueue()
    kit.run_for(1, raises=False)
    events = list(handle.stream(follow=False))
    assert seen(events) == expected
    assert [event.task_id for event in events[2:5]] == ["chosen"] * 3
    assert (len(redis.keys("*:stream:*")), redis.keys("*:relay:*")) == (1, [])


def test_across_the_shards_of_a_cluster(new_app, tmp_path):
    with ClusterSet(tmp_path) as cluster:
        app = new_app(cluster.url)
        assert len({cluster.primary(queue) for queue in "abc"}) == 3
        run, expected = declare(app, "b", "c")
        handle = run.using(queue="a").enqueue()

        async def read():
            return [event async for event in handle.astream(timeout=30)]

        with serving(app, queues=["a", "b", "c", "default"]):
            assert seen(asyncio.run(read())) == seen(handle.stream()) == expected
        for primary in cluster.primaries():
            with primary.client() as node:
                assert audit.problems(node) == []
        app.client.close()


@pytest.mark.parametrize("where", ["default", "other"])
def test_a_shared_step_emits_to_the_run_that_created_it(app, kit, where):
    @app.task(queue=where, unique=True, delay=5)
    def shared() -> None:
        current().emit("once")

    @app.workflow(retention=60)
    async def run() -> None:
        await shared.run()

    creator = run.enqueue()
    kit.drain()
    joiners = [run.enqueue() for _ in range(3)]
    kit.run_for(5)
    assert seen(creator.stream()) == ["once", SUCCEEDED]
    assert [seen(joiner.stream()) for joiner in joiners] == [[SUCCEEDED]] * 3


def test_a_relay_that_is_broken_off_and_repeated_delivers_each_event_once(app, kit):
    @app.workflow
    async def run() -> None:
        await flow.run(app.task(name="step", queue="other")(lambda: None))

    handle, store = run.enqueue(), app.client.store
    kit.drain(queues=["default"])
    hand = Hand(store, "other")
    (attempt,) = hand.claim()
    write(hand, attempt, 0, 1, 2)
    parcels, _ = store.run(store.call(streams._RELAY, store.queue_key("other"), ("collect", "default", 0)))
    store.run(store.call(streams._RELAY, store.queue_key("default"), ("deliver", "other"), parcels))
    write(hand, attempt, 2, 3)
    store.run(streams.relay(store, "other", "default"))
    store.run(store.call(streams._RELAY, store.queue_key("default"), ("deliver", "other"), parcels))
    assert seen(handle.stream(follow=False)) == [1, 2, 3]
    hand.settle(attempt)


def test_a_body_emits_once_through_replays_crashes_restarts_and_a_cancel(app, kit, hand):
    @app.workflow
    async def count(start: int) -> None:
        try:
            for number in start, start + 1:
                flow.emit(number)
                await flow.signal("next")
        except flow.Cancelled:
            flow.emit("stopping")
            raise
        await count.restart(start + 2)

    handle = count.enqueue(0)
    for _ in range(4):
        hand.claim()
        hand.crash()
        kit.drain()
        handle.signal("unrelated")
        handle.signal("next")
    kit.drain()
    handle.cancel()
    kit.drain()
    assert seen(handle.stream()) == [0, 1, 2, 3, 4, "stopping", ("end", "cancelled")]


@pytest.mark.parametrize("retention", [0, 60])
def test_a_run_with_a_long_journal_keeps_its_events_when_it_ends(app, kit, retention):
    @app.task
    def say(number: int) -> str:
        current().emit(number)
        return "x" * 10_000

    @app.workflow(retention=retention)
    async def run() -> None:
        for number in range(5):
            await say.run(number)

    handle = run.enqueue()
    kit.drain()
    assert seen(handle.stream()) == [*range(5), SUCCEEDED]


def test_a_step_whose_record_was_dropped_is_still_marked_when_it_runs_again(app, kit):
    tries = []

    @app.task(max_retry=0)
    def say() -> None:
        tries.append(current().id)
        current().emit(len(tries))
        assert len(tries) == 2

    @app.workflow(max_retry=1, retry_delay=60)
    async def run() -> None:
        await say.run()

    handle = run.enqueue()
    kit.drain(raises=False)
    app.inspector.delete_task("default", tries[0])
    kit.run_for(60)
    assert seen(handle.stream()) == [1, ("retry", None), 2, SUCCEEDED]


@pytest.mark.parametrize("through_a_child", [False, True])
@pytest.mark.parametrize("where", ["default", "other"])
def test_a_step_that_has_lost_a_race_adds_no_more(app, kit, where, through_a_child):
    step = app.task(name="step", queue=where, delay=5)(lambda: None)

    @app.workflow(queue=where)
    async def child() -> None:
        await step.run()

    @app.workflow
    async def run() -> None:
        await flow.first(reply=(child if through_a_child else step).run(), stop=flow.signal("stop"))
        flow.emit("over")
        await flow.signal("more")

    handle, hand = run.enqueue(), Hand(app.client.store, where)
    kit.drain()
    kit.advance(5)
    (attempt,) = hand.claim()
    write(hand, attempt, 0, 1)
    handle.signal("stop")
    hand.store.run(streams.relay(hand.store, where, "default"))
    kit.drain()
    write(hand, attempt, 1, 2)
    kit.drain()
    assert seen(handle.stream(follow=False)) == [1, "over"]
    hand.settle(attempt)
