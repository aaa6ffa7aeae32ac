import time

import pytest

from soloq import Task, Unique
from tests.inspector.states import BASE, STATES, Q, fill, ids, put, put_one_of_each
from tests.support.servers import wait_for


def rows(result):
    return [line.split() for line in result.stdout.splitlines()]


def test_stats_has_a_row_for_each_queue_and_one_for_all(soloq, client, hand):
    assert "no queues yet" in soloq("stats").stderr
    put_one_of_each(client, hand)
    client.enqueue_many([Task("t", queue="low")] * 1200)
    soloq("queue pause low")
    head, default, low, total = rows(soloq("stats"))[:4]
    assert head[:8] == ["QUEUE", *map(str.upper, STATES)]
    assert default[:8] == [Q, *"1111111"] and low[:3] == ["low", "(paused)", "1,200"]
    assert total[:3] == ["(all)", "1,201", "1"]
    stats = soloq.json("stats")
    assert (stats["total"]["pending"], stats["queues"][1]["paused"], len(stats["redis"])) == (1201, True, 1)


def test_queues_are_listed_inspected_and_have_a_history(soloq, client, hand):
    put(client, hand, "archived")
    assert soloq.json("queue ls") == [{"queue": Q, "size": 1, "paused": False}]
    assert rows(soloq("queue list"))[1] == [Q, "1", "no"]
    assert ["Archived", "1"] in rows(soloq("queue inspect default"))
    assert soloq.json("queue inspect default")[0]["memory_usage"] > 0
    assert ["1", "1", "100.00%"] in [row[2:] for row in rows(soloq("queue history default -x 2"))]
    assert len(soloq.json("queue history default")) == 10


def test_a_misspelt_queue_is_not_paused_and_does_not_stop_the_others(soloq, client, inspector):
    client.enqueue(Task("t"))
    assert "Did you mean 'default'" in soloq("queue pause defualt default", exits=3).stderr
    assert [(info.queue, info.paused) for info in inspector.stats()] == [(Q, True)]
    assert soloq.json("queue unpause default") == [{"queue": Q, "paused": False, "changed": True}]
    assert "running already" in soloq("queue resume default").stdout


def test_a_queue_with_tasks_is_removed_only_by_force_and_with_consent(soloq, client, inspector):
    fill(client, 3)
    assert "still has tasks" in soloq("queue rm default", exits=4).stderr
    assert "--yes" in soloq("queue delete default -f", exits=2).stderr
    assert inspector.queue_info(Q).size == 3
    assert soloq.json("queue remove default -f -y") == [{"queue": Q, "deleted": 3}]


def test_each_state_can_be_listed_and_each_task_inspected(soloq, client, hand):
    for state, id in put_one_of_each(client, hand).items():
        group = ["-g", "g"] if state == "aggregating" else []
        _, row = rows(soloq("task ls -q default -s", state, *group))
        assert (row[:2], row[-1]) == ([id, state], "x")
        assert ["Type", state] in rows(soloq("task inspect -q default -i", id))
        assert soloq.json("task inspect", id)["state"] == state


def test_a_listing_has_pages_with_or_without_a_type(soloq, client):
    all_ids = fill(client, 70, "ab")

    def listed(options):
        return [task["id"] for task in soloq.json("task list -s pending " + options)]

    assert listed("") == all_ids[:30] and listed("--page 3") == all_ids[60:] and listed("--size 0") == all_ids
    assert listed("-t b --page 2 --size 5") == all_ids[11:21:2]
    assert "--page 2" in soloq("task list -s pending -t a").stderr


def test_tasks_are_named_by_option_or_argument_and_found_in_any_queue(soloq, client, inspector):
    first, second, third = fill(client, 3, queue="low")
    assert soloq("task archive -q low -i", first).stdout.endswith("” in queue “low”.\n")
    soloq("task cancel", second, third)
    soloq("task run", first)
    assert "it is pending" in soloq("task run", first, second, exits=4).stderr
    assert ids(inspector.tasks("low", "pending")) == [first, second]
    soloq("task rm", third)
    soloq("task delete", third, exits=3)
    soloq("task delete -q low", third, exits=3)
    client.enqueue(Task("t"), task_id=first)
    assert "--queue" in soloq("task delete", first, exits=2).stderr
    assert len(inspector.find(first)) == 2


def test_a_task_is_rescheduled_and_edited(soloq, client, inspector):
    id = client.enqueue(Task("t")).id
    soloq("task reschedule --process_in 1h30m", id)
    assert inspector.task(Q, id).next_process_at.timestamp() - time.time() == pytest.approx(5400, abs=60)
    soloq("task reschedule --at 2900-01-01T02:00:00+02:00", id)
    soloq("task update -l", "\udcff", id)
    task = soloq.json("task inspect", id)
    assert (task["next_process_at"], task["payload_base64"]) == ("2900-01-01T00:00:00+00:00", "/w==")


def test_bulk_commands_count_and_only_deleting_needs_consent(soloq, client, inspector):
    fill(client, 6, "ab")
    assert (
        soloq("task archiveall -q default -s pending -t a").stdout
        == "Archived 3 tasks of type “a” in queue “default”.\n"
    )
    assert soloq.json("task cancelall -s pending") == {
        "done": 3,
        "skipped": 0,
        "errors": {},
        "stopping": 0,
        "moved": 0,
    }
    soloq("task runall -s archived")
    assert "the 6 pending tasks" in soloq("task deleteall -s pending", exits=2, input="y\n").stderr
    assert soloq("task deleteall -s pending --yes").stdout == "Deleted 6 tasks in queue “default”.\n"
    assert "cannot run pending" in soloq("task runall -s pending", exits=2).stderr


def test_archiving_more_than_the_archive_keeps_needs_consent(soloq, client, inspector):
    inspector.set_archive_limits("default", max_count=9999)
    fill(client, 10_001)
    assert "up to 2 will be deleted" in soloq("task archiveall -s pending", exits=2).stderr
    assert inspector.delete_queue(Q, force=True) == 10_001


def test_a_bulk_command_says_what_it_skipped(soloq, client, hand):
    for _ in range(8):
        put(client, hand, "archived", unique=True)
    result = soloq("task runall -s archived", exits=4)
    assert (
        result.stdout == "Queued 1 task in queue “default”. Skipped 7.\n"
        and result.stderr.count("uniqueness key") == 5
    )


def test_groups_servers_and_schedules_of_go_are_shown(soloq, go, inspector):
    assert soloq.json("server ls") == soloq.json("cron ls") == []
    go.enqueue("t", group="digest")
    go.serve(queues={"low": 3}, concurrency=4)
    entry = go.schedule("@every 1s", "tick", b"{}", max_retry=2)
    assert rows(soloq("group ls -q default"))[1] == ["digest", "1"]
    wait_for(
        lambda: inspector.servers() and inspector.schedules() and inspector.schedule_history(entry), "Go"
    )
    assert {str(go.process.pid), "0/4", "low=3"} < set(rows(soloq("server list"))[1])
    assert {entry, "tick", "MaxRetry(2)"} < set(rows(soloq("cron list"))[1])
    first = inspector.tasks(Q, "pending").items[0].id
    assert rows(soloq("cron history", entry))[-1][:2] == [entry, first]
    assert soloq.json("cron history", entry)[entry][-1]["task_id"] == first
    soloq("cron history unknown", exits=3)


def test_keys_are_listed_inspected_cancelled_and_freed(soloq, client):
    line = ids(
        client.enqueue_many([Task.json("sync", {"a": 1, "b": 2}, unique=Unique.serial(by=["b", "a"]))] * 3)
    )
    client.enqueue_many([Task("mail", b"raw", unique=600)] * 2)
    held, timed = soloq.json("unique ls")
    assert (held["holder"], held["followers"], timed["policy"]) == (line[0], line[1:], "timed")
    assert rows(soloq("unique list -t sync"))[1][:4] == [held["name"], "serial", line[0], "pending"]
    assert soloq.json("unique inspect sync", '{"b": 2, "a": 1}') == held
    assert ["Behind", "it", *line[1:]] in rows(soloq("unique inspect", held["name"]))
    assert rows(soloq("unique stats"))[1] == [Q, "mail", "1", "0"]
    soloq("unique free", held["name"], exits=4)
    soloq("unique cancel", held["name"], exits=2)
    assert soloq.json("unique cancel -y", held["name"])["cancelled"] == 3
    soloq("unique free mail raw")
    assert "is free" in soloq("unique inspect mail raw", exits=3).stderr


def test_the_doctor_fails_until_the_damage_is_repaired(soloq, client, redis):
    client.enqueue(Task("t"))
    assert "No worker serves this queue" in soloq("doctor", exits=1).stdout
    soloq("queue pause default")
    assert soloq("doctor").stdout.endswith("No problem found.\n")
    redis.lpush(BASE + "pending", "nobody")
    report = soloq("doctor", exits=1).stdout
    assert "1 found: nobody" in report and "--repair" in report
    assert [d["repaired"] for d in soloq.json("doctor --repair") if d["code"] == "ghost"] == [True]
    soloq("doctor -q default")


def test_stored_text_cannot_send_control_codes_to_the_terminal(soloq, go, client, hand, redis):
    evil = "\x1b]0;title\x07\x9b2J\r\u202e\x7f[bold]"
    go.enqueue(evil, evil.encode(), queue=evil, task_id=evil, group=evil, unique=60, headers={evil: evil})
    id = client.enqueue(Task("t", f'{{"a":"{evil[-9:]}"}}'.encode())).id
    hand.settle(*hand.claim(), "archive", error=evil, traceback=evil + "\nnext")
    redis.lpush(BASE + "pending", evil)
    shown = [
        soloq("doctor", exits=1),
        soloq("task run -q", evil + "x", "id", exits=3),
        soloq("doctor --repair", exits=1),
    ]
    for words, *more in [
        ("stats",),
        ("queue ls",),
        ("queue inspect", evil),
        ("queue pause", evil),
        ("group ls -q", evil),
        ("unique ls -q", evil),
        ("task ls -s aggregating -q", evil, "-g", evil),
        ("task ls -s archived",),
        ("task inspect", evil),
        ("task inspect", id),
    ]:
        shown += [soloq(words, *more), soloq(words, *more, "--json")]
    for result in shown:
        assert "[bold]" in result.output and result.output.replace("\n", "").isprintable(), result.output
    assert soloq.json("task inspect", evil)["payload"] == evil


def test_stats_names_the_queues_whose_tasks_wait_for_a_worker(soloq, client):
    for queue in "low", "paused":
        client.enqueue(Task("t"), queue=queue)
    client.enqueue(Task("t"), queue="later", delay=60)
    soloq("queue pause paused")
    assert "no worker serves: low\n" in soloq("stats").stdout


@pytest.mark.parametrize("command", ["list", "runall"])
def test_the_default_queues_tasks_do_not_pass_for_all(soloq, client, command):
    client.enqueue(Task("t"))
    client.enqueue(Task("t"), queue="low", delay=60)
    assert "--queue: low\n" in soloq(f"task {command} -s scheduled").stderr
    assert "low" not in soloq(f"task {command} -s scheduled -q default").stderr


@pytest.mark.parametrize("command", ["task run held", "task runall -s scheduled"])
def test_running_a_task_that_waits_for_a_limit_says_that_it_still_applies(soloq, client, hand, command):
    client.enqueue(Task("t"), task_id="held")
    hand.settle(*hand.claim(), "limited", delay=600_000)
    assert "“default”. Limits still apply" in soloq(command).stdout


def test_the_start_of_an_id_is_not_called_a_task_that_is_gone(soloq, client, inspector):
    client.enqueue(Task("t"), task_id="1a2b3c4d-5e6f")
    assert "'1a2b3c4d-5e6f' starts so" in soloq("task archive 1a2b3c4d", exits=3).stderr
    assert inspector.task(Q, "1a2b3c4d-5e6f").state == "pending"
