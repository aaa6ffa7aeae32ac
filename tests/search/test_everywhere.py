"""One search through every queue and state."""

import asyncio
from uuid import uuid4

import pytest
from pydantic import SecretStr
from redis.crc import key_slot

from soloq import Task, TaskFilter, TaskState, Unique, UsageError
from soloq.store.inspection.everywhere import EverywhereSearch
from tests.support.servers import ClusterSet
from tests.support.workers import burst


def test_an_order_is_found_in_every_queue_and_state_with_exact_matches_first(order, inspector):
    seen = []
    found = inspector.search_all("1042", progress=lambda *numbers: seen.append(numbers))
    *exact, partial = found.matches
    assert {match.task.id: match.found_in for match in exact if match.exact} == order
    assert (partial.task.id, partial.exact) == ("other", False)
    assert {match.task.state for match in exact} == set(TaskState)
    assert (found.total, found.searched, seen[-1]) == (9, 11, (11, 11))
    assert [key.holder for key in found.keys] == ["index"]
    assert any("no retention" in part for part in found.not_searched)
    narrowed = asyncio.run(inspector.search_all.aio("1042", ["ship"]))
    assert ({m.task.id for m in narrowed.matches}, narrowed.not_searched[0]) == (
        {"label", "track"},
        "queues other than ship",
    )


def test_many_partial_matches_do_not_crowd_out_an_exact_one(client, inspector):
    client.enqueue_many(Task("job", b"order 7%d" % n) for n in range(1500))
    client.enqueue(Task("job", b"order 7."), task_id="it")
    found = inspector.search_all("order 7", limit=5)
    assert (found.total, len(found.matches), found.matches[0].task.id) == (1501, 5, "it")


@pytest.mark.parametrize("pasted", ["{id}", "{ID}", ' "{id}",', "'{ID}'", "“{id}”", "`{id}`", "{short}"])
def test_an_id_is_taken_as_people_paste_it(client, inspector, pasted):
    id = client.enqueue(Task("job")).id
    client.enqueue(Task("job", id.encode()))
    pasted = pasted.format(id=id, ID=id.upper(), short=f"{id[:8]}…{id[-6:]}")
    first = inspector.search_all(pasted).matches[0]
    assert (first.task.id, first.found_in, first.exact) == (id, "id", True)
    assert [task.id for task in inspector.find(pasted)] == [id]


def test_a_number_does_not_match_the_middle_of_a_random_id(client, inspector):
    id = "aaaaaaaa-1042-4aaa-8aaa-aaaaaaaaaaaa"
    client.enqueue(Task("job"), task_id=id)
    assert (inspector.search_all("1042").total, inspector.search_all(id[:13]).total) == (0, 1)


def test_a_task_that_changes_state_during_the_search_is_found(client, hand):
    client.enqueue_many(Task("job", b"needle") for _ in range(1500))
    search = EverywhereSearch(client.store, "needle", None, 10)
    while not search.complete:
        client.store.run(search.next_batch())
        for attempt in hand.claim(30):
            hand.archive(attempt)
    assert search.count == 1500


def test_a_run_is_found_by_what_its_steps_returned(app, inspector):
    @app.task
    def charge() -> str:
        return "ch_9XK"

    @app.workflow(retention=600)
    async def checkout() -> None:
        await charge.run()

    handle = checkout.enqueue()
    burst(app)
    assert [(m.task.id, m.found_in) for m in inspector.search_all("CH_9xk").matches] == [(handle.id, "steps")]


def test_no_search_finds_a_secret(app, inspector):
    @app.task(retention=600, unique=Unique.once_per(600))
    def login(user: str, password: SecretStr) -> SecretStr:
        return password

    login.enqueue("ann", SecretStr("hunter2"))
    burst(app)
    login.enqueue("ann", SecretStr("hunter3"))
    for text, count in ("ann", 2), ("hunter", 0):
        found = inspector.search_all(text)
        assert (found.total, found.total_keys) == (count, count)
        assert inspector.count("default", "pending", TaskFilter(text=text)) == count / 2


@pytest.mark.parametrize("text", ["", "  ", None, "x" * 10_001])
def test_text_that_cannot_be_searched_is_refused(inspector, text):
    with pytest.raises(UsageError, match="text"):
        inspector.search_all(text)


def test_a_cluster_is_searched_on_every_shard_and_one_that_is_down_is_named(new_app, tmp_path):
    queues = [f"q{number}" for number in range(6)]
    with ClusterSet(tmp_path, "cluster-require-full-coverage no", shards=2) as cluster:
        app = new_app(f"{cluster.url}?timeout=1")
        app.client.enqueue_many(Task("t", b"needle", queue=q, fair_key="a", unique=600) for q in queues)
        found = app.inspector.search_all("needle")
        assert (sorted(match.task.queue for match in found.matches), found.total_keys) == (queues, 6)
        assert app.inspector.apply_all("cancel", "q0", where=TaskFilter(fair_key="a")).done == 1
        lost = cluster.nodes[key_slot(b"asynq:queues") < 8192]
        up = [queue for queue in queues if cluster.primary(queue) is not lost]
        lost.kill()
        found = app.inspector.search_all("needle")
        assert sorted(match.task.queue for match in found.matches) == up != queues
        assert lost.address in found.not_searched[0]


def test_a_key_is_found_by_any_part_of_its_payload_and_cut_text_says_so(client, hand, inspector, redis):
    def enqueue(size, **options):
        mark = str(uuid4())
        client.enqueue(Task("job", f"{'x' * size}{mark}".encode()), **options)
        return mark

    cooling, lost = (enqueue(size, unique=Unique.once_per(600)) for size in (900, 2000))
    labelled = enqueue(0, unique=Unique.once_per(600, key="k" * 300))
    for attempt in hand.claim():
        hand.settle(attempt)
    held, timed = enqueue(50_000, unique=True), enqueue(200, unique=600)
    found = [
        [key.cut for key in inspector.search_keys(text)] for text in (cooling, labelled, held, timed, lost)
    ]
    assert found == [[False], [True], [True], [False], []]
    assert [key.cut for key in inspector.search_keys("x" * 1000) if key.cooling] == [True]


def test_a_page_of_timed_locks_is_not_empty_beside_many_other_keys(client, inspector, redis):
    redis.eval("for n = 1, 40000 do redis.call('SET', 'cache:' .. n, '', 'EX', 600) end", 0)
    client.enqueue_many(Task("job", b"%d" % n, unique=600) for n in range(3))
    page = inspector.keys("default", "timed")
    assert (len(page), page.next_cursor) == (3, None)


def test_the_archive_lists_and_searches_its_newest_first(client, hand, inspector, advance):
    for number in range(5):
        client.enqueue(Task("job", b"x"), task_id=number)
        hand.archive(*hand.claim())
        advance(2)
    pages = [inspector.tasks("default", "archived", size=2, page=page) for page in (1, 2, 3, 4)]
    assert [[task.id for task in page] for page in pages] == [["4", "3"], ["2", "1"], ["0"], []]
    found = inspector.search("default", "archived", TaskFilter(text="x"), size=2, page=2)
    assert ([task.id for task in found], found.total) == (["2", "1"], 5)


@pytest.mark.parametrize(
    ("error", "pattern"),
    [
        ("HTTPError: 401", None),
        ("HTTPError: 503 Server Error: Service Unavailable for url: /orders/", None),
        ("HTTPStatusError: Client error '429 Too Many Requests'", None),
        ("HTTPError: HTTP Error 502: Bad Gateway", None),
        ("ApiError: status_code=404", None),
        ("RuntimeError: the bank returned 500.", None),
        ("KeyError: 404", "KeyError: *"),
        ("ValueError: order 404 failed", "ValueError: order * failed"),
        ("OrderError: 1042", "OrderError: *"),
        ("ValueError: bad postcode 1042", "ValueError: bad postcode *"),
    ],
)
def test_errors_are_grouped_by_their_status_and_not_by_their_subject(client, hand, inspector, error, pattern):
    client.enqueue(Task("job"))
    hand.settle(*hand.claim(), "archive", error=error)
    (group,) = inspector.error_groups("default", "archived")
    assert group.error == (pattern or error)
    assert inspector.count("default", "archived", TaskFilter(error_like=group.error)) == 1


def test_a_cancelled_task_is_not_in_the_group_of_its_last_error(client, hand, inspector):
    cancelled, _ = client.enqueue_many([Task("job"), Task("job")])
    for attempt, kind in zip(hand.claim(), ("retry", "archive"), strict=True):
        hand.settle(attempt, kind, error="declined", delay=9000)
    cancelled.cancel()
    groups = {group.error: group.count for group in inspector.error_groups("default", "archived")}
    assert groups == {"declined": 1, "soloq: task cancelled": 1}
    assert (
        inspector.apply_all("run", "default", "archived", where=TaskFilter(error_like="declined")).done == 1
    )
    assert cancelled.info().ended == "cancelled"


@pytest.mark.parametrize(
    "typed", ["#1042", "order 1042", "Order #1042?", "1042, order", "order:1042", "order=1042"]
)
def test_words_may_stand_apart_in_a_task_or_a_key(client, inspector, typed):
    client.enqueue(Task("job", b'{"order":1042}'), task_id="it", unique=True)
    client.enqueue(Task("job", b'{"order":10425}'), unique=True)
    found = inspector.search_all(typed)
    assert [(m.task.id, m.found_in, m.exact) for m in found.matches] == [("it", "payload", True)]
    assert [key.holder for key in found.keys] == ["it"]


def test_a_phrase_goes_before_its_words_and_in_quotes_is_all_that_matches(client, inspector):
    client.enqueue(Task("job", b"acme 17"), task_id="phrase")
    client.enqueue(Task("job", b"17"), task_id="apart", fair_key="acme")
    client.enqueue(Task("job", b"17"), fair_key="globex")
    client.enqueue(Task.json("job", ["acme", SecretStr("17")]))
    assert [match.task.id for match in inspector.search_all("acme 17").matches] == ["phrase", "apart"]
    assert [match.task.id for match in inspector.search_all('"acme 17"').matches] == ["phrase"]
