"""`using(signal=)`: each signal is read once, by the run that holds the key or by a new one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from uuid import uuid4

import pytest
from sqlalchemy.orm import Session

from soloq import PayloadError, Schedule, Task, TaskIDConflictError, Unique, UsageError, flow
from soloq.contrib.sqlalchemy import enqueue_on_commit
from tests.features.outbox.shop import Shop
from tests.support.servers import ClusterSet, wait_for
from tests.support.workers import burst, serving

HOLDS = {
    "unique": {"unique": True},
    "by": {"unique": Unique(by="user")},
    "timed": {"unique": 600},
    "latest": {"unique": Unique.latest(by="user")},
    "serial": {"unique": Unique.serial(by="user")},
    "id": {"task_id": "chat"},
}
every_hold = pytest.mark.parametrize("hold", HOLDS.values(), ids=HOLDS)


@pytest.fixture
def chat(app, ran):
    """It reads `turns` messages. "again" restarts it, and "fail" fails it."""

    @app.task
    def note(message: object) -> None:
        ran.append(message)

    @app.workflow(name="chat", retention=60)
    async def chat(user: int, turns: int = 100) -> None:
        for _ in range(turns):
            await note.run(message := await flow.signal("message"))
            assert message != "fail"
            if message == "again":
                await chat.restart(user, turns)

    return chat


def say(chat, message, turns=100, id=None):
    return chat.using(signal=("message", message, id)).enqueue(7, turns)


@every_hold
def test_the_first_starts_the_run_and_the_others_signal_it(chat, hold, drain, ran):
    chat = chat.using(**hold)
    first, early = say(chat, "a"), say(chat, Decimal(2))
    drain()
    late = say(chat, "c")
    drain()
    assert ran == ["a", Decimal(2), "c"]
    assert (first.outcome, late.outcome, {first.id, early.id, late.id}) == (
        "created",
        "signalled",
        {first.id},
    )


@every_hold
def test_signals_that_a_run_leaves_unread_start_the_next(app, chat, hold, drain, ran):
    chat = chat.using(**hold)
    say(chat, 0, turns=2)
    drain()
    for number in range(1, 4):
        say(chat, number, turns=2)
    drain()
    assert ran == [0, 1, 2, 3]
    assert app.inspector.runs().total == 0
    assert say(chat, 4, turns=2).outcome == "created"


@every_hold
def test_none_is_lost_or_read_twice_around_a_restart(chat, hold, drain, ran):
    messages = ["again", "a", "again", "again", "b"]
    for message in messages:
        say(chat.using(**hold), message)
    drain()
    assert ran == messages


@every_hold
def test_a_signal_with_an_id_is_taken_once_whichever_way_it_is_sent(app, chat, hold, drain, ran):
    chat, event = chat.using(**hold), uuid4()
    run = say(chat, "starts", id=1)
    repeats = [say(chat, "early", id="1")]
    drain()
    assert say(chat, "again", id=event).outcome == "signalled"
    assert run.signal("message", "direct", id=3)
    drain()
    repeats += [say(chat, "late", id=id) for id in (1, str(event))]
    repeats.append(asyncio.run(chat.using(signal=("message", "late", 3)).aenqueue(7, 100)))
    assert [run.signal("message", "late", id=id) for id in (1, event)] == [False, False]
    bulk = app.client.enqueue_many([chat.using(signal=("message", "bulk", 4)).task(7, 100)] * 2)
    drain()
    assert ran == ["starts", "again", "direct", "bulk"]
    assert {(each.outcome, each.id) for each in [*repeats, bulk[1]]} == {("already_signalled", run.id)}


@every_hold
def test_a_signal_that_is_passed_on_takes_its_id_along(chat, hold, drain, ran):
    chat = chat.using(**hold)
    say(chat, 0, turns=2, id=0)
    drain()
    for number in 1, 2:
        say(chat, number, turns=2, id=number)
    drain()
    assert say(chat, "repeat", turns=2, id=2).outcome == "already_signalled"
    drain()
    assert ran == [0, 1, 2]


@pytest.mark.parametrize(
    ("hold", "message"),
    [({"task_id": "chat"}, "a"), ({"task_id": "chat"}, "fail"), ({"unique": Unique.once_per(60)}, "a")],
)
def test_a_run_that_has_ended_knows_its_ids_while_it_has_its_id_or_key(chat, drain, ran, hold, message):
    outcomes = []
    for _ in range(2):
        outcomes.append(say(chat.using(**hold), message, turns=1, id="event").outcome)
        drain()
    assert (outcomes, ran) == (["created", "already_signalled"], [message])


def test_a_run_that_replaces_another_inherits_its_ids(chat, drain, ran):
    chat, outcomes = chat.using(task_id="chat"), []
    for id in "aabcab":
        outcomes.append(say(chat, id, turns=1, id=id).outcome)
        drain()
    assert [each == "created" for each in outcomes] == [True, False, True, True, False, False]
    # These three meet one run, which reads the first and passes the others on.
    for id in "def":
        say(chat, id, turns=1, id=id)
    drain()
    assert {say(chat, id, turns=1, id=id).outcome for id in "abcdef"} == {"already_signalled"}
    assert ran == list("abcdef")


def test_only_the_last_500_ids_are_inherited(chat, drain):
    chat = chat.using(task_id="chat")
    run = say(chat, "first", turns=1)
    assert all(run.signal("other", 0, id=n) for n in range(600))
    drain()
    run = say(chat, "second", turns=2)
    assert [run.signal("other", 0, id=n) for n in (599, 100, 99)] == [False, False, True]


def test_a_run_that_was_undone_takes_its_signal_again(app, do, drain, ran):
    @do.workflow
    async def order() -> None:
        await do.charge()
        await do(await flow.signal("ship"))

    do.broken.add("parcel")
    send = order.using(task_id="order", signal=("ship", "parcel", "event")).enqueue
    run = send()
    drain()
    with pytest.raises(TaskIDConflictError, match=r"signal was not sent.*Run it again"):
        order.using(task_id="order", signal=("ship", "parcel", "other event")).enqueue()
    do.broken.clear()
    app.inspector.run_task("default", "order")
    drain()
    assert send().outcome == "signalled"
    drain()
    assert (ran, run.info().state) == (["charge", "parcel", "refund", "charge", "parcel"], "completed")


@pytest.mark.parametrize("ending", ["fail", "cancel"])
def test_a_run_that_ends_badly_passes_its_unread_signals_on(chat, drain, ran, ending):
    chat = chat.using(unique=True)
    first = say(chat, "a")
    drain()
    say(chat, "fail") if ending == "fail" else first.cancel()
    assert say(chat, "b").id == first.id
    drain()
    assert (first.info().state, ran[-1], ran.count("b")) == ("archived", "b", 1)


def test_a_failed_run_keeps_its_id_and_its_signals_until_it_is_replaced(chat, drain, ran):
    chat = chat.using(task_id="chat")
    say(chat, "fail")
    drain()
    with pytest.raises(TaskIDConflictError, match="reuse_id"):
        say(chat, "lost")
    say(chat.using(reuse_id=True), "b")
    drain()
    assert ran == ["fail", "b"]


def test_a_failed_run_keeps_its_unread_signals_with_its_timed_lock(app, chat, drain, ran):
    run, _ = (say(chat.using(unique=600), message) for message in ("fail", "b"))
    drain()
    assert (ran, app.inspector.timeline(run.queue, run.id).unread_signals) == (["fail"], ["message"])


def test_a_debounced_run_gets_every_signal(chat, drain, kit, ran):
    for message in "abc":
        say(chat.using(unique=Unique.debounce(10, by="user")), message)
    kit.advance(11)
    drain()
    assert ran == ["a", "b", "c"]


def test_a_repeat_does_not_replace_newer_arguments(chat, drain, ran):
    for id, turns in (1, 1), (2, 2), (1, 1):
        say(chat.using(unique=Unique.latest(by="user")), id, turns, id)
    drain()
    assert ran == [1, 2]


def test_with_no_key_each_starts_a_run_in_bulk_async_and_by_name(app, chat, drain, ran):
    tasks = [chat.using(signal=("message", n), fair_key="ada").task(7, 1) for n in range(2)]
    keyed = [Task.json("chat", {"user": 8}, unique=True, signal=("message", n)) for n in (2, 3)]
    outcomes = [handle.outcome for handle in app.client.enqueue_many(tasks + keyed)]
    asyncio.run(chat.using(signal=("message", 4)).aenqueue(7, 1))
    drain()
    assert (outcomes, sorted(ran)) == (["created"] * 3 + ["signalled"], [0, 1, 2, 3, 4])


@pytest.mark.parametrize("detach", [False, True])
def test_a_step_can_start_or_signal_another_run(app, chat, drain, ran, where, detach):
    @app.workflow(retention=60)
    async def sender(message: str) -> None:
        await flow.start(
            chat.using(queue=where, unique=True, signal=("message", message)).run(7, 2), detach=detach
        )

    runs = [sender.enqueue(message) for message in "ab"]
    drain()
    assert (ran, [run.info().state for run in runs]) == (["a", "b"], ["completed"] * 2)


def test_senders_race_with_runs_that_keep_ending(app, chat, ran):
    chat = chat.using(unique=True)
    with serving(app), ThreadPoolExecutor(3) as senders:
        list(senders.map(lambda number: say(chat, number, turns=1), range(90)))
        wait_for(lambda: len(ran) >= 90 and not app.inspector.runs().total, "every message to be read")
    assert sorted(ran) == list(range(90))


def test_it_goes_through_the_outbox(app, chat, ran, tmp_path, caplog):
    shop = Shop(app, f"sqlite:///{tmp_path}/shop.db")
    for message in "abab":
        with Session(shop.engine) as session, session.begin():
            enqueue_on_commit(session, chat.using(unique=True, signal=("message", message, message)), 7)
    burst(app)
    shop.engine.dispose()
    assert (ran, shop.rows, "dropped" in caplog.text) == (["a", "b"], 0, False)


@pytest.mark.parametrize("if_duplicate", ["raise", "return"])
def test_a_full_journal_is_named_as_the_cause(new_app, url, if_duplicate):
    app = new_app(url, max_payload=2000)

    @app.workflow(unique=True, if_duplicate=if_duplicate)
    async def chat() -> None:
        await flow.signal("end")

    run = chat.enqueue()
    burst(app)
    long = chat.using(signal=("message", "x" * 1200))
    assert long.enqueue().outcome == "signalled"
    with pytest.raises(PayloadError, match=f"journal of run '{run.id}' .* past its limit"):
        long.enqueue()
    assert [each.outcome for each in app.client.enqueue_many([long.task()])] == ["journal_full"]
    assert app.inspector.timeline(run.queue, run.id).unread_signals == ["message"]


def test_bad_uses_are_refused(app, chat):
    with pytest.raises(UsageError, match="a name and a value"):
        chat.using(signal="message")
    for id in "", 1.5:
        with pytest.raises(UsageError, match="a signal's id"):
            chat.using(signal=("message", 1, id))
    with pytest.raises(UsageError, match="task_id= or unique="):
        say(chat, "no key", id=1)
    with pytest.raises(UsageError, match="plain task"):
        app.task(name="plain")(lambda: None).using(signal=("message", 1))
    with pytest.raises(UsageError, match="group="):
        chat.using(signal=("message", 1), group="g")
    with pytest.raises(UsageError, match="cannot have signal="):
        Schedule("@daily", chat.using(signal=("message", 1)).task(7))
    with pytest.raises(PayloadError, match="past the limit"):
        chat.using(signal=("message", "x" * 2**20))


@pytest.mark.long
def test_it_works_on_a_cluster_where_runs_are_found_in_every_slot(new_app, tmp_path):
    with ClusterSet(tmp_path) as cluster:
        app = new_app(cluster.url)

        @app.workflow(unique=True, retention=60)
        async def echo() -> list[str]:
            return [await flow.signal("message") for _ in range(2)]

        send = [echo.using(queue=queue, tags=["t"], signal=("message", n)) for queue in "abc" for n in "12"]
        runs = [each.enqueue() for each in send]
        burst(app, queues=list("abc"))
        assert [run.result(timeout=1) for run in runs] == [["1", "2"]] * 6
        assert sorted(run.queue for run in app.inspector.runs(None, "all", tag="t")) == list("abc")
        assert app.inspector.runs(None, "completed").total == 3
        app.client.close()
