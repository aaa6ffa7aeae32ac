from datetime import UTC, datetime, timedelta

import pytest

from soloq import Client, KeyChangedError, Task, TaskFilter, TaskState, TaskStateError, Unique, UsageError
from soloq.inspector import live_search
from soloq.inspector.inspector import Inspector
from soloq.store.inspection.search import TaskSearch
from tests.inspector.states import STATES, Q, fill, ids, put
from tests.support.servers import ClusterSet


def fail(client, hand, error, type="t", payload=b""):
    id = client.enqueue(Task(type, payload)).id
    hand.settle(*hand.claim(), "archive", error=error)
    return id


@pytest.mark.parametrize("state", STATES)
def test_every_state_is_searched_and_its_matches_acted_on(inspector, client, hand, state):
    ids_by_payload = {p: put(client, hand, state, Task("t", p)) for p in (b"a needle", b"hay")}
    where = TaskFilter(text="NEEDLE")
    found = inspector.search(Q, state, where)
    assert (ids(found), found.total) == ([ids_by_payload[b"a needle"]], 1)
    assert inspector.apply_all("cancel" if state == "active" else "delete", Q, state, where=where).done == 1
    assert inspector.count(Q, state, TaskFilter(text="hay")) == 1


@pytest.mark.parametrize(
    ("payload", "typed"),
    [
        (b'{"order":42}', '"order": 42'),
        (b'{"order": 42}', '"order":42'),
        ('{"name":"Émile"}'.encode(), "émile"),
        (b'{"name":"M\\u00fcller"}', "müller"),
        (b'{"q":"a\\u0026b"}', "a&b"),
        (b'{"path":"C:\\\\tmp"}', "C:\\tmp"),
        (b"\xff100%.*[\x00", "100%.*["),
    ],
)
def test_text_is_found_however_it_is_encoded(inspector, client, payload, typed):
    wanted, _ = client.enqueue_many([Task("t", payload), Task("t", b"100 other")])
    assert ids(inspector.search(Q, "pending", TaskFilter(text=typed))) == [wanted.id]


def test_text_is_looked_for_in_the_payload_and_the_last_error_only(inspector, client, hand):
    in_error, in_payload = fail(client, hand, "a word"), fail(client, hand, "e", payload=b"word")
    fail(client, hand, "e", type="word")
    assert set(ids(inspector.iter_tasks(Q, "archived", where=TaskFilter(text="word")))) == {
        in_error,
        in_payload,
    }
    assert ids(inspector.search(Q, "archived", TaskFilter(error="word"))) == [in_error]
    assert inspector.count(Q, "archived", TaskFilter(text="default")) == 0


def test_a_search_counts_all_matches_pages_them_and_reports_progress(inspector, client):
    wanted, steps = fill(client, 1200, "ab")[::2], []
    page = inspector.search(
        Q, "pending", TaskFilter(type="a"), page=2, size=400, progress=lambda *n: steps.append(n)
    )
    assert (ids(page), page.total, page.next_cursor) == (wanted[400:], 600, None)
    assert len(steps) > 2 and steps[-1] == (1200, 1200)


def test_a_search_misses_no_task_while_workers_drain_those_before_it(inspector, client, hand):
    fill(client, 1500)
    client.enqueue_many([Task("late")] * 600)
    assert inspector.count(Q, "pending", TaskFilter(type="late"), progress=lambda *_: hand.claim(200)) == 600


def test_failures_are_grouped_by_type_and_error_latest_first(inspector, client, hand, advance):
    errors = {
        "S3Error: no object 7f3a9c-11 for ann@example.com\nat line 3": "S3Error: no object * for *",
        "HTTP 503 from shop": "HTTP 503 from shop",
        "HTTP 404 from shop": "HTTP 404 from shop",
        "KeyError: 'name'": "KeyError: 'name'",
        "x" + "é" * 900: "x" + "é" * 99,
    }
    for error in errors:
        fail(client, hand, error)
        advance(2)
    other_type = fail(client, hand, "HTTP 503 from shop", type="u")
    advance(2)
    latest = fail(client, hand, "S3Error: no object 12 for bob@example.org")
    groups = inspector.error_groups(Q, "archived")
    assert [(g.count, g.latest_id) for g in groups[:2]] == [(2, latest), (1, other_type)]
    assert [g.error for g in groups if g.type == "t"] == [[*errors.values()][n] for n in (0, 4, 3, 2, 1)]
    for group in groups:
        where = TaskFilter(type=group.type, error_like=group.error)
        assert inspector.apply_all("run", Q, "archived", where=where).done == group.count


def test_a_group_spans_steps_and_tasks_with_no_error_form_one(inspector, client):
    fill(client, 700)
    inspector.apply_all("archive", Q, "pending")
    (group,) = inspector.error_groups(Q, "archived")
    assert (group.error, group.count) == ("(no error)", 700)
    assert inspector.count(Q, "archived", TaskFilter(error_like=group.error)) == 700


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda i: TaskFilter(text=""), "not empty"),
        (lambda i: TaskFilter(text="x" * 20_000), "longer than"),
        (lambda i: i.search(Q, "pending", "text"), "must be a TaskFilter"),
        (lambda i: i.tasks(Q, "pending", type="a", where=TaskFilter(type="b")), "give one"),
        (lambda i: i.error_groups(Q, "pending"), "retry, archived"),
        (lambda i: i.apply("run", Q, ["x"], state="retyr"), "Did you mean 'retry'"),
    ],
)
def test_bad_arguments_are_explained(inspector, call, says):
    with pytest.raises(UsageError, match=says):
        call(inspector)


def test_an_action_with_a_state_skips_tasks_that_have_left_it(inspector, client, hand):
    done, waiting = put(client, hand, "completed"), put(client, hand, "retry")
    result = inspector.apply("run", Q, [done, waiting, "gone"], state="retry")
    assert (result.done, result.skipped, result.moved) == (1, 2, 2)
    with pytest.raises(TaskStateError, match="it is completed now"):
        inspector.delete_task(Q, done, state="retry")
    assert inspector.task(Q, done).state == "completed"


def test_tasks_past_their_deadline_are_not_run(inspector, client, hand, advance):
    soon, late = (datetime.now(UTC) + timedelta(hours=hours) for hours in (1, 3))
    expired, _ = (put(client, hand, "archived", deadline=deadline) for deadline in (soon, late))
    advance(7200)
    result = inspector.apply_all("run", Q, "archived")
    assert (result.done, list(result.errors)) == (1, [expired])


def test_a_key_is_acted_on_only_in_the_version_that_was_read(inspector, client, hand):
    task = Task("t", unique=Unique.serial())
    _, follower = client.enqueue_many([task] * 2)
    changes = [
        lambda: (follower.cancel(), client.enqueue(task)),
        lambda: hand.settle(*hand.claim()),
        lambda: client.enqueue(task),
    ]
    for change in changes:
        version = inspector.key(task).version
        change()
        with pytest.raises(KeyChangedError):
            inspector.cancel_key(task, version=version)
    assert inspector.cancel_key(task, version=inspector.key(task).version) == 2


@pytest.mark.parametrize("options", [{}, {"retention": 60}])
def test_keys_of_every_kind_are_found_by_their_text_or_payload(inspector, client, hand, options):
    client.enqueue(Task.json("cool", {"order": "A-77"}, unique=Unique.once_per(60), **options))
    hand.settle(*hand.claim())
    long = b"x" * 500
    client.enqueue_many(
        [
            Task("held", unique=Unique(key="order a-77"), queue="other"),
            Task("timed", b"A-77", unique=60),
            Task("whole", long, unique=True),
        ]
    )
    found = [(key.type, key.text, key.preview) for key in inspector.search_keys("a-77")]
    assert found == [
        ("cool", None, '{"order":"A-77"}'),
        ("held", "order a-77", None),
        ("timed", None, "A-77"),
    ]
    assert [key.type for key in inspector.search_keys("a-77", [Q], type="t*")] == ["timed"]
    assert [key.preview for key in inspector.search_keys(long.decode())] == [long[:1024].decode()]


def test_shortened_ids_and_keys_are_found_on_every_shard(tmp_path):
    with ClusterSet(tmp_path, shards=2) as cluster, Client(cluster.url) as client:
        queues, inspector = list("abcd"), Inspector.on(client)
        assert len({cluster.primary(queue).address for queue in queues}) == 2
        for queue in queues:
            client.enqueue(Task("t", b"needle", unique=60), queue=queue, task_id=f"[start]-{queue}-end")
        assert [task.queue for task in inspector.find("[start]…end")] == queues
        assert [task.queue for task in inspector.find("[st...b-end")] == ["b"]
        assert inspector.find("[start]") == []
        assert [key.queue for key in inspector.search_keys("needle")] == queues


def test_a_costly_live_search_rests_before_it_is_repeated(client, monkeypatch):
    now = 0

    def start():
        nonlocal now
        now += 1
        return TaskSearch(client.store, Q, TaskState.PENDING, None, TaskFilter(type="t"))

    monkeypatch.setattr(live_search, "monotonic", lambda: now)
    monkeypatch.setattr(live_search, "BATCHES_PER_SLICE", 1)
    fill(client, 600)
    live, counts = live_search.LiveSearch(start), []
    for pause in 0, 9, 2:
        now += pause
        counts.append([client.store.run(live.advance()) for _ in range(4)][-1].count)
        client.enqueue(Task("t"))
    assert counts == [600, 600, 602]
