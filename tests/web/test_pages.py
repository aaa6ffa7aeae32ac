import json
from datetime import UTC, datetime
from threading import Event

import pytest

from soloq import Task, Unique, current
from soloq.inspector.inspector import Inspector
from soloq.presentation.display import STATES
from soloq.web import Dashboard
from tests.support.servers import ClusterSet, RedisServer, wait_for
from tests.support.workers import burst, serving
from tests.web.visitor import HOSTILE, ODD_NAMES, Visitor


def readings(page, id):
    return json.loads(page.part(id).all("svg")[0]["data-readings"])[1:]


def ids(page):
    return [row[1] for row in page.part("tasks").rows()]


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/", "No queues yet"),
        ("/charts", "No queues yet"),
        ("/unique", "No duplicates yet"),
        ("/servers", "soloq worker"),
        ("/schedules", "app.schedule"),
        ("/groups", "app.aggregator"),
    ],
)
def test_an_empty_store_gets_advice(visitor, path, advice):
    page = visitor.open(path)
    assert page.status == 200 and advice in page.text


def test_the_overview_counts_each_state(visitor, every_state):
    (row,) = visitor.open().part("queues").rows()
    assert row[:9] == ["default no worker", "7 tasks", *["1"] * 7]
    assert row[10:12] == ["3", "66.7%"]


def test_many_queues_are_paged_sorted_and_filtered(client, visitor):
    client.enqueue_many([Task("job", queue=f"q{n:02}") for n in [*range(60), 55]])
    assert [row[0] for row in visitor.open().follow("Next").rows()] == [
        f"q{n} no worker" for n in range(50, 60)
    ]
    assert visitor.open().follow("Pending").rows()[0][0] == "q55 no worker"
    assert [row[0] for row in visitor.open(name="Q07").rows()] == ["q07 no worker"]


def test_live_charts_show_rates_size_and_latency(client, hand, advance, visitor):
    client.enqueue_many([Task("job")] * 100)
    visitor.open()
    first, *others = hand.claim(40)
    hand.archive(first)
    for attempt in others:
        hand.settle(attempt)
    advance(40)
    for page in visitor.open(), visitor.open("/charts", queue="default"):
        assert [point[2] for point in readings(page, "chart-size")] == ["100", "61"]
        assert float(readings(page, "chart-processed")[-1][2]) == pytest.approx(1, rel=0.12)
        assert float(readings(page, "chart-failed")[-1][2]) == pytest.approx(1 / 40, rel=0.12)
        assert readings(page, "chart-latency")[-1][2].startswith("4")
    assert readings(page, "chart-error")[-1][2] == "2.5%"


def test_a_paused_queue_does_not_count_towards_the_overall_latency(app, advance, visitor):
    app.client.enqueue(Task("job"))
    app.inspector.pause("default")
    advance(7200)
    assert "Latency 0s" in visitor.open().part("chart-latency").text
    assert "Latency 2h" in visitor.open("/queue", queue="default").part("chart-latency").text


def test_history_sums_the_queues_day_by_day(client, hand, advance, visitor):
    advance(86400 - datetime.now(UTC).timestamp() % 86400 + 60)
    for settle in hand.archive, hand.settle, hand.settle:
        client.enqueue(Task("job"))
        settle(*hand.claim())
    advance(2 * 86400)
    client.enqueue(Task("job"))
    hand.settle(*hand.claim())
    days = [point[2:] for point in readings(visitor.open().follow("7d"), "daily")]
    assert days == [["0", "0"]] * 4 + [["2", "1"], ["0", "0"], ["1", "0"]]


def test_each_state_lists_its_task_and_leads_to_it(visitor, every_state):
    for state in STATES:
        page = visitor.open("/queue", queue="default").follow(f"{state.title()} 1")
        assert ids(page) == [state]
        assert page.follow(state).all("h1")[0].text == f"job {state}"


def test_tasks_are_paged_and_a_page_past_the_end_is_the_last(client, visitor):
    client.enqueue_many([Task("job", task_id=f"t{n}") for n in range(60)])
    first = visitor.open("/queue", queue="default")
    assert ids(first.follow("Next")) == [f"t{n}" for n in range(25, 50)]
    assert ids(visitor.open("/queue", queue="default", page=10**18)) == [f"t{n}" for n in range(50, 60)]
    assert len(ids(first.follow("100 rows"))) == 60


def test_a_filter_says_how_far_it_searched_and_goes_on(client, visitor, monkeypatch):
    monkeypatch.setattr("soloq.inspector.live_search.BATCHES_PER_SLICE", 1)
    client.enqueue_many([*[Task("hay")] * 500, Task("needle:x", task_id="found")])
    page = visitor.open("/queue", queue="default", type="needle:*")
    assert "so far Searched 500 of 501" in page.text and "all matching" not in page.text
    assert ids(page.follow("Search on")) == ["found"]


def test_a_task_is_found_by_id_in_any_queue(client, visitor):
    client.enqueue(Task("job"), task_id="x", queue="a")
    assert visitor.open("/find", id=" x ").part("details").facts()["Id"] == "x"
    client.enqueue(Task("job"), task_id="x", queue="b")
    assert sorted(row[1] for row in visitor.open("/find", id="x").rows()) == ["a", "b"]
    assert "retention" in visitor.open("/find", id="y").text


def test_a_task_is_found_by_its_id_as_lists_shorten_it_or_by_its_start(client, visitor):
    id = client.enqueue(Task("job")).id
    (short,) = ids(visitor.open("/queue", queue="default"))
    assert short != id and visitor.open("/find", id=f"{short} ").part("details").facts()["Id"] == id
    assert [row[0] for row in visitor.open("/find", id=id[:8]).rows()] == [short]


def test_a_refused_type_leads_to_the_cooling_key_that_refused_it(client, hand, visitor):
    tasks = [Task.json("charge", {"order": n}, unique=Unique.once_per(600)) for n in range(100, 160)]
    client.enqueue_many(tasks)
    for attempt in hand.claim(60):
        hand.settle(attempt)
    client.enqueue_many(tasks[:1])
    page = visitor.open("/unique").follow("charge")
    assert "60 keys" in page.part("matches").text
    assert page.follow("Next").follow("Previous").part("keys").rows()[0][1] == '{"order":100}'
    assert [row[1] for row in visitor.open("/unique", text=" 143 ").part("keys").rows()] == ['{"order":143}']


def test_with_a_formatter_errors_are_searched_but_payloads_and_keys_are_not(app, hand):
    app.client.enqueue(Task("job", b"4111x", unique=True, task_id="x"))
    visitor = Visitor(Dashboard(app, auth="none", format_payload=lambda type, data: "hidden"))
    assert "4111x" not in visitor.open("/unique").press("Cancel tasks").response.text
    hand.settle(*hand.claim(), "archive", error="declined")
    for path in "/queue", "/api/tasks", "/api/errors", "/unique":
        assert visitor.open(path, queue="default", state="archived", text="4111").status == 400
    assert ids(visitor.open("/queue", queue="default", state="archived", error="DECL")) == ["x"]
    assert ids(visitor.open("/queue", queue="default", state="archived", error="4111")) == []


def test_a_tasks_page_shows_its_headers_attempts_and_traceback(app, visitor):
    @app.task(headers={"tenant": "eu"}, max_retry=3, task_id="x")
    def fail(count: int):
        raise ValueError(HOSTILE)

    fail.enqueue(2**70)
    burst(app)
    page = visitor.open("/find", id="x")
    assert page.part("payload").all("pre")[0].raw == f'{{\n  "count": {2**70}\n}}'
    assert page.part("headers").facts() == {"tenant": "eu"}
    assert page.part("details").facts()["Retries"] == "1 of 3 spent"
    assert "raise ValueError(HOSTILE)" in page.part("error").text and HOSTILE in page.part("error").text


def test_a_running_task_shows_its_progress_and_server_and_then_its_result(app, visitor):
    release = Event()

    @app.task(name="slow", task_id="x", retention=60)
    def slow() -> list[str]:
        current().progress(3, 4, "nearly")
        release.wait(30)
        return ["done"]

    handle = slow.enqueue()
    with serving(app, concurrency=7):
        try:
            wait_for(lambda: handle.info().progress, "the progress")
            assert "3 of 4: nearly" in visitor.open("/find", id="x").part("progress").text
            assert "of 7 busy" in wait_for(
                lambda: "pid" in (t := visitor.open("/servers").text) and t, "a beat"
            )
            (server,) = wait_for(app.inspector.servers, "the server")
            assert "of 7 busy" in visitor.open("/servers", id=server.id).text
        finally:
            release.set()
        handle.result(timeout=30)
    assert visitor.open("/find", id="x").part("result").all("pre")[0].text == '[ "done" ]'


def test_a_large_binary_payload_is_cut_and_can_be_downloaded_whole(client, visitor):
    payload = bytes(range(256)) * 2000
    client.enqueue(Task("job", payload), task_id="x")
    page = visitor.open("/find", id="x")
    assert "only the start is shown" in page.text and "000000 00 01 02" in page.text
    assert len(page.response.content) < 30_000
    download = visitor.http.get(page.labelled("a", "Download")["href"])
    assert download.content == payload and download.headers["content-disposition"].startswith("attachment")


@pytest.mark.parametrize("formatter", [lambda type, data: "hidden", lambda type, data: 1 / 0])
def test_a_formatter_keeps_stored_bytes_off_every_page_even_if_it_fails(app, hand, formatter):
    task = Task.json("job", {"card": "4111x"}, unique=Unique(by="card"), task_id="x")
    app.client.enqueue(task)
    visitor = Visitor(Dashboard(app, auth="none", format_payload=formatter))
    pages = [visitor.open(path) for path in ("/queue?queue=default", "/find?id=x", "/unique")]
    pages += [visitor.open("/key", queue="default", name=task.unique_key()[0])]
    assert [(page.status, "4111x" in page.response.text) for page in pages] == [(200, False)] * 4
    assert visitor.open("/download", queue="default", id="x", part="payload").status == 400


@pytest.mark.parametrize("name", ODD_NAMES)
def test_odd_names_stay_text_and_work_in_links(app, visitor, name, monkeypatch):
    # Go and earlier releases store names that soloq now refuses.
    monkeypatch.setattr("soloq.model.validation.look_alike_fault", lambda text: None)
    task = Task(name, name.encode(), queue=name, task_id=name, group=name, headers={name: name})
    app.client.enqueue(task, unique=Unique(key=name))
    groups, keys = visitor.open("/groups"), visitor.open("/unique")
    listing = groups.follow(name)
    detail = visitor.open(listing.part("tasks").all("tbody")[0].all("a")[0]["href"])
    key = keys.follow(name)
    for page in visitor.open(), visitor.open().follow(name), groups, keys, listing, detail, key:
        assert page.status == 200 and name in page.raw
        assert not page.part("main").all("script") + page.part("main").all("img")
    assert detail.part("payload").all("pre")[0].raw == name
    assert listing.press("Delete selected", picked=[0]).press("Delete").notice.startswith("Deleted task “")


@pytest.mark.parametrize(
    ("address", "status", "says"),
    [
        ("/queue", 400, "lacks queue="),
        ("/queue?queue=defualt", 404, "Did you mean 'default'"),
        ("/queue?queue=default&state=retyr", 400, "Did you mean 'retry'"),
        ("/queue?queue=default&page=-1", 400, "whole number"),
        ("/api/tasks?queue=default&state=retry&cursor=99999999999999999999", 400, "ursor"),
        ("/queue?queue=%ff%00", 404, "no queue"),
        ("/task?queue=default&id=gone", 404, "retention"),
        ("/key?queue=default&name=job:", 404, "is free"),
        ("/schedule?id=none", 404, "No such schedule"),
        ("/servers?id=none", 404, "No such server"),
        ("/?days=0", 400, "Days cannot be"),
        ("/static/../request.py", 404, "no such page"),
        ("/static/%2e%2e/request.py", 404, "no such page"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(client, visitor, address, status, says):
    client.enqueue(Task("job"))
    page = visitor.open(address)
    assert (page.status, says in page.text) == (status, True)


def test_a_schedule_leads_to_its_history_and_its_tasks(app, advance, visitor):
    app.schedule("@every 1m", Task("report", b"{}", queue="unserved"), name="a/b")
    with serving(app):
        wait_for(lambda: app.inspector.schedules(), "the schedule")
        advance(60)
        wait_for(lambda: app.inspector.schedule_history("a/b").items, "a tick")
        page = wait_for(lambda: (p := visitor.open("/schedules")).rows() and p, "a beat").follow("a/b")
    assert page.facts()["When"] == "@every 1m"
    assert page.follow(page.rows()[0][1]).all("h1")[0].text == "report pending"


def test_groups_are_paged_across_queues(client, visitor):
    client.enqueue_many([Task("job", queue=q, group=f"g{n:02}") for q in "ab" for n in range(20)])
    first = visitor.open("/groups")
    assert first.rows() + first.follow("Next").rows() == [
        [f"g{n:02}", q, "1"] for q in "ab" for n in range(20)
    ]


def test_the_redis_page_gives_facts_and_advice(visitor, redis):
    page = visitor.open("/redis")
    assert page.facts()["Eviction policy"] == "noeviction"
    assert page.facts()["run_id"] == str(redis.info()["run_id"])
    assert "Set appendonly to yes" in page.text


def test_in_a_cluster_the_redis_page_says_where_each_queue_lives(tmp_path):
    with ClusterSet(tmp_path, shards=2) as cluster, Inspector(cluster.url) as inspector:
        inspector.pause("mail")
        visitor = Visitor(Dashboard(inspector, auth="none"))
        ((queue, _, node),) = visitor.open("/redis").part("locations").rows()
        assert (queue, node) == ("mail", cluster.primary("mail").address)
        assert {visitor.open(path).status for path in ("/", "/unique", "/queue?queue=mail")} == {200}


def test_while_redis_is_down_every_page_has_a_banner(tmp_path):
    with RedisServer(tmp_path) as server, Inspector(server.url, redis_timeout=0.05) as inspector:
        visitor = Visitor(Dashboard(inspector, auth="none"))
        server.kill()
        for path in (
            "/",
            "/queue?queue=q",
            "/find?id=x",
            "/unique",
            "/servers",
            "/schedules",
            "/groups",
            "/redis",
        ):
            page = visitor.open(path)
            assert page.status == 503 and "Redis is not answering" in page.part("banner").text
        assert "Redis failed" in visitor.post("/act/queue?do=pause&queue=q").notice


def test_gos_tasks_servers_schedules_and_locks_are_shown_and_acted_on(go, visitor):
    odd = "line\nbreak\x1b/{x}"
    go.enqueue("hang", b'{"a":1}', task_id="running", unique=60)
    go.enqueue("job", b"\xff", task_id=odd, queue=odd)
    go.serve(handlers={"hang": "hang"})
    go.schedule("@every 1h", "tidy")
    go.wait_for_runs(1)
    servers = wait_for(lambda: (p := visitor.open("/servers")).rows() and p, "Go's heartbeat")
    assert servers.rows()[0][:4] == ["running", "hang", "default", '{"a":1}']
    assert wait_for(lambda: visitor.open("/schedules").rows(), "Go's scheduler")[0][1] == "@every 1h"
    assert (
        visitor.open("/unique", kind="timed").press("Release lock").press("Release lock").notice
        == 'Freed key “{"a":1}”.'
    )
    go.enqueue("hang", b'{"a":1}', unique=60, delay=600)
    listing = visitor.open().follow("line break\\x1b/{x}")
    assert listing.press("Archive selected", picked=[0]).notice.startswith("Archived task “")
    assert go.GetTaskInfo(odd, odd).State == "archived"
    go.release()
