"""However a task ends, its key is freed and its follow-up starts. Whatever comes back is admitted again."""

import pytest

from soloq import DuplicateTaskError, Task, Unique
from soloq.inspector.inspector import Inspector
from tests.unique.helpers import FOLLOWING, POLICIES, edit, version_of, versions

Q = "default"


@pytest.fixture
def inspector(client):
    return Inspector.on(client)


WHILE_RUNNING = {
    "revoke": lambda hand, attempt: hand.settle(attempt, "revoke"),
    "final failure": lambda hand, attempt: hand.archive(attempt),
    "cancel": lambda hand, attempt: hand.settle(attempt, "cancel"),
    "unreadable": lambda hand, attempt: hand.settle(attempt, "unreadable", error="no"),
    "last crash": lambda hand, _: hand.crash(),
}
WHILE_WAITING = {
    "cancel": lambda inspector, handle: handle.cancel(),
    "cancel by key": lambda inspector, handle: inspector.cancel_key(handle.info().key),
    "archive": lambda inspector, handle: inspector.archive_task(Q, handle.id),
    "archive all": lambda inspector, handle: inspector.apply_all("archive", Q, handle.info().state),
    "delete": lambda inspector, handle: inspector.delete_task(Q, handle.id),
    "delete all": lambda inspector, handle: inspector.apply_all("delete", Q, handle.info().state),
    "remove the queue": lambda inspector, _: inspector.delete_queue(Q, force=True),
}


@pytest.mark.parametrize("way", WHILE_RUNNING)
def test_the_end_of_a_run_frees_the_key_or_starts_the_follow_up_at_once(way, client, hand, advance, redis):
    for policy in POLICIES:
        redis.flushall()
        client.enqueue(edit(policy, 0, max_retry=0))
        advance(101)
        (attempt,) = hand.claim()
        behind = client.enqueue(edit(policy, 1))
        advance(101)

        WHILE_RUNNING[way](hand, attempt)

        if policy in FOLLOWING:
            assert behind.info().state == "pending", policy
        else:
            assert redis.keys("*}:keys") + redis.keys("*}:unique:*") + redis.keys("*}:cooling:*") == [], (
                policy
            )


@pytest.mark.parametrize("way", WHILE_WAITING)
def test_ending_a_waiting_task_frees_its_key(way, client, inspector, redis):
    for policy in POLICIES:
        for delay in 0, 500:
            WHILE_WAITING[way](inspector, client.enqueue(edit(policy, delay=delay)))
            assert redis.keys("*}:keys") + redis.keys("*}:unique:*") == [], policy


@pytest.mark.parametrize("way", ["cancel", "archive", "delete", "delete all"])
def test_a_line_closes_up_when_its_head_or_a_member_is_ended(way, client, hand, inspector):
    head, _, middle, _ = client.enqueue_many(edit("serial", version) for version in range(4))
    middle.cancel()
    WHILE_WAITING[way](inspector, head)
    for version in 1, 3:
        (attempt,) = hand.claim()
        assert versions([attempt]) == [version]
        hand.settle(attempt)


@pytest.mark.parametrize("unique", [True, 3600])
def test_deleting_a_group_frees_its_members_keys(unique, client, inspector):
    task = Task("t", b"p", unique=unique, group="g", if_duplicate="return")
    assert [client.enqueue(task).outcome for _ in range(2)] == ["created", "duplicate"]
    inspector.apply_all("delete", Q, "aggregating", group="g")
    assert client.enqueue(task).outcome == "created"


@pytest.mark.parametrize("policy", POLICIES)
def test_trimming_an_old_task_leaves_the_key_with_its_new_holder(policy, client, hand, advance, inspector):
    client.enqueue(edit(policy, 0)).cancel()
    holder = client.enqueue(edit(policy, 1))
    advance(91 * 86400)
    assert hand.run_maintenance()["archived"] == 1
    assert inspector.key(edit(policy)).holder == holder.id


def test_a_task_whose_timed_lock_ran_out_does_not_free_the_next_holders_key(client, hand, advance):
    client.enqueue(Task("t"), unique=60)
    (late,) = hand.claim()
    advance(61)
    holder = client.enqueue(Task("t"), unique=True)
    hand.settle(late)
    assert client.enqueue(Task("t"), unique=60, if_duplicate="return").id == holder.id


@pytest.mark.parametrize("policy", ["unique", "once_per", "latest", "debounce"])
def test_an_archived_task_cannot_run_again_while_its_twin_lives(policy, client, inspector):
    old = client.enqueue(edit(policy, 0))
    old.cancel()
    twin = client.enqueue(edit(policy, 1))
    with pytest.raises(DuplicateTaskError) as refusal:
        inspector.run_task(Q, old.id)
    assert (refusal.value.task_id, old.info().state, version_of(twin.info())) == (twin.id, "archived", 1)

    twin.cancel()
    inspector.run_task(Q, old.id)
    assert client.enqueue(edit(policy, 2)).id == old.id


@pytest.mark.parametrize("unique", [3600, True, Unique(by="user"), Unique.latest(by="user")], ids=repr)
def test_the_key_follows_an_edited_payload(unique, client, inspector):
    edited, other = client.enqueue_many(edit(unique, user=user, delay=500) for user in (1, 2))
    with pytest.raises(DuplicateTaskError):
        inspector.update_payload(Q, edited.id, edit(unique, user=2).payload)

    inspector.update_payload(Q, edited.id, edit(unique, user=3).payload)

    freed, *met = client.enqueue_many(edit(unique, user=user) for user in (1, 2, 3))
    assert (freed.outcome, [handle.id for handle in met]) == ("created", [other.id, edited.id])


def test_refusals_and_replacements_are_counted_for_each_queue_and_type(client, inspector):
    client.enqueue_many([edit("unique")] * 3 + [edit("latest", user=2)] * 4)
    client.enqueue_many(
        [Task("a:b", queue="low", task_id="x")] * 2 + [Task("a:b", queue="low", unique=60)] * 2
    )
    counts = {(c.queue, c.type): (c.refused, c.replaced) for c in inspector.deduplicated()}
    assert counts == {(Q, "edit"): (2, 3), ("low", "a:b"): (2, 0)}
