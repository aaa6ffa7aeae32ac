import base64

from soloq import Task, current
from soloq.web import Dashboard
from tests.support.servers import wait_for
from tests.support.workers import serving
from tests.web.visitor import Visitor

SCRIPT = {"accept": "application/json", "sec-fetch-site": "same-origin"}


def test_scripts_read_json(app, visitor, every_state):
    def get(path):
        return visitor.http.get(f"/api/{path}").json()

    assert [(queue["queue"], queue["size"]) for queue in get("queues")] == [("default", 7)]
    assert get("queue?queue=default")["memory_usage"] > 0
    assert get("history?queue=default&days=1")[0]["failed"] == 2
    assert get("groups?queue=default") == [{"group": "g", "size": 1}]
    assert [task["id"] for task in get("tasks?queue=default&state=retry")["items"]] == ["retry"]
    assert base64.b64decode(get("task?queue=default&id=retry")["payload"]) == b"{}"
    assert get("schedule?id=none") == {"items": [], "total": 0, "next_cursor": None}
    assert get("deduplicated") == []
    assert all("used_memory" in info for info in get("redis").values())
    assert "no queue 'other'" in get("queue?queue=other")["message"]
    assert "queues, queue, history" in get("nothing")["message"]


def test_scripts_act_without_being_asked_and_hear_of_refusals(app, visitor, every_state):
    done = visitor.http.post("/act/tasks?do=delete&queue=default&all=archived", headers=SCRIPT)
    assert (done.status_code, done.json()) == (200, {"message": "Deleted 1 task in queue “default”."})
    assert app.inspector.find("archived") == []
    assert (
        visitor.http.post("/act/tasks?do=delete&queue=default&id=active", headers=SCRIPT).status_code == 409
    )


def test_formatters_apply_to_json_too(app):
    @app.handler("job")
    def job(task):
        current().write_result(b"secret")

    app.schedule("@every 1h", Task("job", b"secret"))
    handle = app.client.enqueue(Task("job", b"secret"), retention=60)
    http = Visitor(
        Dashboard(app, auth="none", format_payload=lambda *_: "p", format_result=lambda *_: "r")
    ).http
    with serving(app):
        handle.result(timeout=30)
        (entry,) = wait_for(lambda: http.get("/api/schedules").json(), "the schedule")
        assert len(wait_for(lambda: http.get("/api/servers").json(), "the server")) == 1
    (task,) = http.get("/api/tasks?queue=default&state=completed").json()["items"]
    assert list(map(base64.b64decode, (entry["payload"], task["payload"], task["result"]))) == [
        b"p",
        b"p",
        b"r",
    ]
