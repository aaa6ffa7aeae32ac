from soloq import Task, Unique
from soloq.presentation.display import short_id
from tests.inspector.states import Q, put


def test_tasks_are_searched_counted_and_acted_on(soloq, client):
    client.enqueue_many([Task("mail:send", b"to Ann" if n % 2 else b"to Bob") for n in range(9)])
    result = soloq("task list -s pending --size 3 --text", "ann ")
    assert result.stdout.count("to Ann") == 3 and "Found 4 matching tasks" in result.stderr
    assert "--type 'mail*' would match 9 tasks" in soloq("task deleteall -s pending -t mail").stderr
    assert (
        "Delete the 4 pending tasks containing “ann”"
        in soloq("task deleteall -s pending --text ann", exits=2).stderr
    )
    soloq("task deleteall -s pending --yes --text", " ", exits=2)
    assert (
        soloq("task deleteall -s pending --text ann --yes").stdout
        == "Deleted 4 tasks containing “ann” in queue “default”.\n"
    )


def test_an_error_group_is_listed_and_run(soloq, client, hand):
    client.enqueue_many([Task("t")] * 3)
    for attempt, error in zip(hand.claim(3), ["order 1 failed", "order 2 failed", "no route"], strict=True):
        hand.settle(attempt, "archive", error=error)
    assert {g["error"]: g["count"] for g in soloq.json("task errors")} == {"order * failed": 2, "no route": 1}
    assert "order * failed" in soloq("task errors").stdout
    assert soloq("task runall -s archived -t t --error-like", "order * failed").stdout.startswith(
        "Queued 2 tasks"
    )


def test_an_action_says_what_really_happened(soloq, client, hand):
    done, running = put(client, hand, "completed"), put(client, hand, "active")
    assert soloq("task run -s retry", done, exits=4).stdout.endswith("had changed or left the retry state.\n")
    assert soloq("task cancel", running).stdout.startswith("Asked ")


def test_a_shortened_id_names_a_task_only_if_it_fits_one(soloq, client, inspector):
    id = client.enqueue(Task("t")).id
    client.enqueue_many([Task("t", task_id=f"order-{n}") for n in (1, 2)])
    assert soloq.json("task inspect", short_id(id))["id"] == id
    assert "fits 2 tasks" in soloq("task delete -q default order-...", exits=2).stderr
    soloq("task delete order-", exits=3)
    assert inspector.count(Q, "pending") == 3


def test_keys_are_searched_in_every_queue(soloq, client):
    client.enqueue_many([Task("t", b"order %d" % n, unique=Unique(), queue="low") for n in (41, 52)])
    assert [key["preview"] for key in soloq.json("unique search 52")] == ["order 52"]
    assert "order 41" in soloq("unique list -q low").stdout
