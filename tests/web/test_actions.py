from datetime import UTC, datetime, timedelta

import pytest

from soloq import DuplicateTaskError, Task, Unique
from soloq.model.task_actions import STATES_FOR

CASES = [(do, state) for do in ("run", "archive", "delete") for state in STATES_FOR[do]]
AFTER = {"run": ["pending"], "archive": ["archived"], "delete": []}


def states(app, id):
    return [task.state for task in app.inspector.find(id)]


def listing(visitor, state="pending", **query):
    return visitor.open("/queue", queue="default", state=state, **query)


@pytest.mark.parametrize(("do", "state"), CASES)
@pytest.mark.parametrize("scope", ["", " selected", " all"])
def test_each_action_works_on_one_a_selection_and_all(app, visitor, every_state, do, state, scope):
    page = listing(visitor, state).press(do.title() + scope, picked=[0] if scope == " selected" else [])
    if do == "delete" or scope == " all" or (do, state) == ("run", "completed"):
        assert states(app, state) == [state]
        page = page.press(do.title())
    subject = "1 task" if scope == " all" else f"task “{state}”"
    assert page.notice.endswith(f" {subject} in queue “default”.") and f"No {state} tasks" in page.text
    assert states(app, state) == AFTER[do]


def test_a_running_task_can_only_be_cancelled(app, visitor, every_state):
    page = listing(visitor, "active")
    assert [b.text for b in page.part("tasks").all("button")] == [
        *("Search", "Cancel all", "Cancel", "Cancel selected", "Select none")
    ]
    page = page.press("Cancel")
    assert "cancelling" in page.text and page.notice.startswith("Asked running task “active” in ")
    assert app.inspector.task("default", "active").cancel_requested


def test_a_selection_leaves_the_others_and_tells_of_what_it_skipped(app, visitor):
    app.client.enqueue_many([Task("job", task_id=id) for id in "abcd"])
    page = listing(visitor)
    app.inspector.delete_task("default", "c")
    assert page.press("Archive selected", picked=[0, 2, 3]).notice.startswith(
        "Archived 2 tasks in queue “default”. Skipped 1 task that had changed or left the pending state. "
    )
    assert [states(app, id) for id in "abd"] == [["archived"], ["pending"], ["archived"]]


def test_all_means_only_the_type_and_group_that_are_shown(app, visitor):
    app.client.enqueue_many([Task(type, group=g, task_id=type + g) for type in "ab" for g in "xy"])
    question = listing(visitor, "aggregating", group="y", type="a").press("Delete all matching")
    assert "of type “a” in group “y” in queue “default”?" in question.text
    question.press("Delete")
    assert [id for id in ("ax", "ay", "bx", "by") if not states(app, id)] == ["ay"]


def test_an_empty_selection_is_not_taken_for_all(app, visitor, every_state):
    assert listing(visitor).press("Archive selected").status == 400
    assert states(app, "pending") == ["pending"]


def test_deleting_a_task_from_its_page_returns_to_its_list_and_says_so_once(visitor, every_state):
    page = visitor.open("/find", id="retry").press("Delete").press("Delete")
    assert "No retry tasks" in page.text and page.notice == "Deleted task “retry” in queue “default”."
    assert visitor.open().notice == ""


def test_a_queue_is_paused_resumed_and_removed_only_when_empty(app, visitor):
    app.client.enqueue(Task("job"))
    page = visitor.open().press("Pause")
    assert app.inspector.queue_info("default").paused
    page = page.follow("default").press("Resume")
    assert not app.inspector.queue_info("default").paused
    page = page.press("Remove").press("Remove")
    assert page.part("toast")["class"] == "error" and app.inspector.queues() == ["default"]
    page = page.press("Delete all").press("Delete").press("Remove").press("Remove")
    assert "No queues yet" in page.text and app.inspector.queues() == []


def test_the_uniqueness_page_shows_holders_followers_and_avoided_work(client, hand, visitor):
    sync, once = Task("sync", unique=Unique.latest(key="user 7")), Task("once", unique=True, queue="other")
    holder = client.enqueue(sync)
    hand.claim()
    follower, *_ = client.enqueue_many([sync] * 4 + [once] * 3)
    page = visitor.open("/unique")
    assert list(page.part("figures").facts().values()) == ["5", "2 duplicates", "3 by newer ones", "2", "1"]
    assert page.part("avoided").rows() == [["sync", "default", "", "0", "3"], ["once", "other", "", "2", "0"]]
    (row,) = page.follow("With followers").part("keys").rows()
    assert row[:4] == ["sync", "user 7", "default", "latest"]
    assert (row[4][:8], row[4].split()[1], row[6][:8]) == (holder.id[:8], "active", follower.id[:8])


def test_paging_reaches_every_key_of_every_queue(client, visitor):
    sizes = {"big": 600} | {f"small{n}": 1 for n in range(12)}
    wanted = {(f"k{n}", queue) for queue, size in sizes.items() for n in range(size)}
    client.enqueue_many([Task("job", queue=queue, unique=Unique(key=key)) for key, queue in wanted])
    page, seen = visitor.open("/unique"), set()
    while True:
        seen |= {(row[1], row[2]) for row in page.part("keys").rows()}
        if "Next" not in [link.text for link in page.all("a")]:
            break
        before, page = page, page.follow("Next")
        assert page.follow("Previous").response.url.params == before.response.url.params
    assert seen == wanted


def test_freeing_a_held_key_cancels_its_tasks(app, visitor):
    handles = app.client.enqueue_many([Task("job", unique=Unique.serial())] * 3)
    question = visitor.open("/unique").follow("job").press("Cancel tasks")
    assert "archived as cancelled" in question.text
    page = question.press("Cancel tasks")
    assert page.status == 200 and page.notice == "Cancelled 3 tasks in queue “default”. Key “job:” is free."
    assert [states(app, handle.id) for handle in handles] == [["archived"]] * 3


def test_freeing_a_cooling_key_lets_a_duplicate_in(client, hand, visitor):
    task = Task("job", unique=Unique.once_per(600))
    client.enqueue(task)
    hand.settle(*hand.claim())
    question = visitor.open("/unique", kind="cooling").press("End cooling")
    with pytest.raises(DuplicateTaskError):
        client.enqueue(task)
    question.press("End cooling")
    assert client.enqueue(task).outcome == "created"


@pytest.mark.parametrize("path", ["/queue?queue=default&state=retry", "/task?queue=default&id=retry"])
@pytest.mark.parametrize("do", ["Run", "Archive", "Delete"])
def test_a_button_skips_a_task_that_has_left_the_state_shown(app, hand, visitor, path, do):
    app.client.enqueue(Task("job"), task_id="retry", retention=600)
    hand.retry(*hand.claim())
    page = visitor.open(path)
    app.inspector.run_task("default", "retry")
    hand.settle(*hand.claim())
    page = page.press(do).press(do) if do == "Delete" else page.press(do)
    assert page.notice == f"Cannot {do.lower()} task 'retry' in queue 'default': it is completed now."
    assert states(app, "retry") == ["completed"]


def test_running_a_task_past_its_deadline_is_refused_and_keeps_its_error(app, hand, advance, visitor):
    app.client.enqueue(Task("job"), task_id="x", deadline=datetime.now(UTC) + timedelta(hours=1))
    hand.settle(*hand.claim(), "archive", error="the real cause")
    advance(3700)
    page = listing(visitor, "archived").press("Run")
    assert "its deadline has passed" in page.notice and "the real cause" in page.part("tasks").text


def test_cancelling_a_running_holder_does_not_call_its_key_free(client, hand, visitor):
    client.enqueue_many([Task("job", unique=Unique.serial())] * 2)
    hand.claim()
    notice = visitor.open("/unique").press("Cancel tasks").press("Cancel tasks").notice
    assert notice.startswith("Cancelled 1 task in queue “default”. Asked 1 running task ")
    assert notice.endswith("It keeps key “job:” until then.")


def test_a_refresh_does_not_use_up_the_message_of_an_action(app, visitor):
    app.client.enqueue(Task("job"))
    pause = listing(visitor).labelled("button", "Pause")
    address = pause.attributes.get("formaction") or pause.parent["action"]
    done = visitor.http.post(address, headers={"sec-fetch-site": "same-origin"}, follow_redirects=False)

    visitor.http.get("/", headers={"x-soloq-refresh": "1"})

    assert "Paused" in visitor.open(done.headers["location"]).notice
