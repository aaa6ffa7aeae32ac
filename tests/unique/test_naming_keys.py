"""Which calls share a key: the payload, by= and key=."""

import os
import subprocess
import sys
import uuid
from datetime import timedelta

import pytest

from soloq import App, PayloadError, Task, Unique, UsageError


def key_of(task):
    return task.unique_key()[0]


def sync_task(unique):
    @App().task(name="sync", unique=unique)
    def sync(user: int, source: str = "web", *, full: bool = False) -> None: ...

    return sync


def test_every_spelling_of_a_call_has_one_key(app):
    @app.task(unique=True, if_duplicate="return")
    def report(user: int, filters: dict[str, int], scale: float = 1.0) -> None: ...

    handles = [
        report.enqueue(1, {"a": 1, "b": 2}),
        report.enqueue(filters={"b": 2, "a": 1}, user=1),
        report.enqueue(1, {"a": 1, "b": 2}, 1),
        report.using(headers={"trace": "x"}, max_retry=1).enqueue(1, {"a": 1, "b": 2}, scale=1.0),
    ]
    assert [handle.outcome for handle in handles] == ["created", "duplicate", "duplicate", "duplicate"]


def test_the_hash_seed_plays_no_part():
    program = """if True:
        from soloq import App, Unique
        def tag(names: set[str], other: int) -> None: ...
        for unique in True, Unique(by="names"):
            print(App().task(name="tag", unique=unique)(tag).task(set("abcdefgh"), 1).unique_key())
    """
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


def test_the_scope_is_the_queue_and_the_type(client):
    tasks = [Task(type, queue=queue, unique=Unique(key="same")) for type in "ab" for queue in "pq"]
    outcomes = [handle.outcome for handle in client.enqueue_many(tasks * 2)]
    assert outcomes == ["created"] * 4 + ["duplicate"] * 4


def test_by_counts_only_what_it_names():
    sync = sync_task(Unique(by=["source", "user"]))
    assert key_of(sync.task(1)) == key_of(sync.task(1, "web", full=True))
    assert len({key_of(task) for task in (sync.task(1), sync.task(2), sync.task(1, "api"))}) == 3
    alone = sync_task(Unique(by=()))
    assert key_of(alone.task(1)) == key_of(alone.task(2, "api"))


def test_by_gives_a_raw_json_task_the_key_of_the_same_typed_call():
    unique = Unique(by=("user", "source"))
    raw = Task("sync", b'{ "source": "w\\u0065b", "more": [], "user": 1 }', unique=unique)
    assert key_of(raw) == key_of(sync_task(unique).task(1))


def test_by_tells_apart_numbers_that_a_float_cannot():
    sync = sync_task(Unique(by="user"))
    assert key_of(sync.task(2**70)) != key_of(sync.task(2**70 + 1))


def positional_only(source, /, full):
    return f"{source} {full}"


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("fixed", "fixed"),
        (lambda user: user, "7"),
        (lambda source, user: f"{source} {user}", "web 7"),
        (lambda a, b, c: f"{a} {b} {c}", "7 web False"),
        (lambda *all: repr(all), "(7, 'web', False)"),
        (lambda user, **others: f"{user} {sorted(others)}", "7 ['full', 'source']"),
        (lambda user, prefix="p", suffix="s": f"{prefix}{user}{suffix}", "p7s"),
        (positional_only, "web False"),
        (lambda user: uuid.UUID(int=user), "00000000-0000-0000-0000-000000000007"),
        (lambda source: f"{source}\n" * 1000, "web\n" * 1000),
    ],
    ids=range(10),
)
def test_a_key_function_gets_the_arguments_that_it_asks_for(key, text, client):
    task = sync_task(Unique(key=key)).task(7)
    assert task.unique_key()[1] == text
    assert [handle.outcome for handle in client.enqueue_many([task, task])] == ["created", "duplicate"]


def test_the_key_function_of_a_raw_task_gets_the_task():
    task = Task("t", b"abc", unique=Unique(key=lambda task: task.payload[:2].decode()))
    assert task.unique_key()[1] == "ab"


async def coroutine_key(user):
    return user


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Unique(by="usr"), "'usr', which is not a parameter of task 'sync'. Did you mean 'user'"),
        (lambda: Unique(key=lambda usr: usr), "'usr', which is not a parameter"),
        (lambda: Unique(key=lambda source, uid, full: uid), "'uid', which is not a parameter"),
        (lambda: Unique(key="user:{user}"), "is not a template.*use by='user'"),
        (lambda: Unique(key=coroutine_key), "cannot be an async function"),
        (lambda: Unique(key=" "), "not blank"),
        (lambda: Unique(key=True), "not True"),
        (lambda: Unique(by="user", key="k"), "not both"),
        (lambda: Unique(by=[1]), "a name in by= must be a string"),
        (lambda: Unique.latest, "call the policy"),
        (lambda: Unique.latest("user"), "min_interval must be a number"),
        (lambda: Unique.once_per(0), "period must be more than 0"),
        (lambda: Unique.debounce(-1), "quiet must be more than 0"),
        (lambda: Unique.debounce(5, at_most=1), "at_most is shorter than quiet"),
    ],
)
def test_a_policy_that_cannot_work_is_refused_where_it_is_declared(declare, message):
    with pytest.raises(UsageError, match=message):
        sync_task(declare())


def test_a_policy_given_at_enqueue_is_checked_against_the_function(client):
    with pytest.raises(UsageError, match="'usr', which is not a parameter"):
        client.enqueue(sync_task(None).task(1), unique=Unique(by="usr"))


@pytest.mark.parametrize(
    ("payload", "unique", "error", "message"),
    [
        (b"text", Unique(by="user"), PayloadError, "needs a payload that is a JSON object"),
        (b"[1]", Unique(by="user"), PayloadError, "needs a payload that is a JSON object"),
        (b'{"User": 1}', Unique(by="user"), PayloadError, "lacks. Did you mean 'User'"),
        (b"", Unique(key=lambda task: None), UsageError, "not None"),
        (b"", Unique(key=lambda task: "\ud800"), UsageError, "must be text"),
        (b"", Unique(key=lambda a, b: a), UsageError, "gets the Task alone"),
    ],
)
def test_a_task_with_no_usable_key_is_refused_and_nothing_is_written(
    payload, unique, error, message, client, redis
):
    with pytest.raises(error, match=message):
        client.enqueue(Task("t", payload, unique=unique))
    assert redis.keys() == []


def test_a_policy_is_a_value():
    assert Unique.debounce(60, by=["b", "a"]) == Unique.debounce(timedelta(minutes=1), by=("a", "b"))
    assert len({Unique(), Unique(), Unique.serial(), Unique(by=())}) == 3
    assert repr(Unique.debounce(1, at_most=5, by="a")) == "Unique.debounce(1, at_most=5, by=('a',))"
