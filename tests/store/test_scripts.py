"""The assembler of Lua scripts, their runtime, and the way out of a task."""

import shutil
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from soloq import StoreError, Task, Unique
from soloq.store import script
from soloq.store.operations import leases
from soloq.store.operations.exchange import exchange
from soloq.store.script import AssemblyError, Script

Q = "asynq:{default}:"


@pytest.fixture
def assemble(tmp_path, monkeypatch):
    """Makes a script of some Lua, which can require the real modules and the given ones."""
    folder = shutil.copytree(script._LUA, tmp_path / "lua")
    monkeypatch.setattr(script, "_LUA", folder)

    def assemble(main, **modules):
        for name, text in {"main": main, **modules}.items():
            (folder / f"{name}.lua").write_text(text)
        return Script("main")

    return assemble


@pytest.fixture
def call(client):
    return lambda script, request=None: client.store.run(client.store.call(script, Q, request))


def test_a_module_runs_once_and_only_when_it_is_reached(assemble, call, redis):
    main = assemble(
        "local function load()\n  return require('counted').value\nend\n"
        "if request then return load() + load() end",
        counted="call('INCR', Q .. 'loads')\nreturn { value = constants.LEASE_SECONDS }",
    )
    assert call(main) is None
    assert redis.get(Q + "loads") is None
    assert call(main, True) == 30
    assert redis.getdel(Q + "loads") == b"1"


def test_a_module_has_its_own_scope(assemble, call):
    main = assemble("local other = require('other')\nreturn hidden", other="local hidden = 1\nreturn {}")
    with pytest.raises(StoreError, match="hidden"):
        call(main)


def test_modules_may_have_more_locals_in_all_than_one_function_can(assemble, call):
    body = "".join(f"local v{n} = {n}\n" for n in range(150)) + "return { last = v149 }"
    main = assemble("local a = require('a')\nlocal b = require('b')\nreturn a.last + b.last", a=body, b=body)
    assert call(main) == 298


def test_comments_and_strings_are_left_alone(assemble, call):
    main = assemble("-- require('x'), it's said\nreturn 'constants.X' .. \"require\"")
    assert call(main) == b"constants.Xrequire"


@pytest.mark.parametrize(
    ("main", "error"),
    [
        ("\nlocal x = require('nowhere')", "main.lua:2: there is no module 'nowhere'"),
        ("return require(request)", "main.lua:1: write require"),
        ("return constants.NOTHING", "main.lua:1: store/constants.py has no NOTHING"),
        ("local a = require('a')", "require each other: a -> b -> a"),
    ],
)
def test_mistakes_are_found_at_assembly(assemble, main, error):
    main = assemble(main, a="local b = require('b')", b="local a = require('a')")
    with pytest.raises(AssemblyError, match=error):
        _ = main.source


def test_an_error_names_its_file_and_line(assemble, call):
    main = assemble(
        "local other = require('other')\nother.fail()",
        other="-- A comment.\nlocal function fail()\n  return {} + 1\nend\nreturn { fail = fail }",
    )
    with pytest.raises(StoreError, match=r"lua/other\.lua:3\b"):
        call(main)


def test_the_commit_runs_writes_that_other_writes_defer(assemble, call, redis):
    call(assemble("on_commit(function() on_commit(function() call('SET', Q .. 'late', 1) end) end)"))
    assert redis.getdel(Q + "late") == b"1"


def test_a_call_whose_commit_fails_leaves_no_receipt(client, redis):
    redis.set(Q + "pending", "not a list")
    with pytest.raises(StoreError, match="WRONGTYPE"):
        client.enqueue(Task("t"))
    assert redis.keys(Q + "receipt:*") == []
    redis.flushall()


def test_the_scripts_know_the_date_of_every_day(assemble, call):
    main = assemble(
        "local counters = require('runtime/counters')\nlocal dates = {}\n"
        "for day = 0, 60000 do dates[day + 1] = counters.utc_date(day * 86400 + day % 2 * 86399) end\n"
        "return dates"
    )
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    assert call(main) == [str((epoch + timedelta(day)).date()).encode() for day in range(60001)]


@pytest.mark.parametrize("unique", [None, 60, Unique()], ids=["plain", "timed", "key"])
@pytest.mark.parametrize("when", ["never", "pending", "running", "renewed", "twice"])
def test_a_task_can_be_taken_off_the_fast_path_at_any_time(assemble, call, client, redis, when, unique):
    disable = assemble("local fast_path = require('lifecycle/fast_path')\nfast_path.disable(request)")
    store, id = client.store, client.enqueue(Task("t", unique=unique)).id
    # Only the full exit announces a task's end.
    redis.hset(f"{Q}t:{id}", "awaited", "1")
    if when == "pending":
        call(disable, id)
    claimed = store.run(exchange(store, "default", "w", [], 1))
    attempt = SimpleNamespace(
        raw_id=id.encode(),
        token=float(claimed.exclusive_token or claimed.token),
        key=claimed.keys[0] if claimed.keys else None,
        lock=(redis.hget(f"{Q}t:{id}", "unique_key") or b"").decode() or None,
        outcome=None,
    )
    if when in ("never", "renewed"):
        assert store.run(leases.renew(store, "w", {"default": [attempt]})) == leases.Renewed(held=[attempt])
    for _ in range({"running": 1, "renewed": 1, "twice": 2}.get(when, 0)):
        call(disable, id)
    with redis.pubsub() as listener:
        listener.subscribe(Q + "finished")
        listener.get_message(timeout=5)
        assert store.run(exchange(store, "default", "w", [attempt], 0)).lost == []
        redis.publish(Q + "finished", "nothing")
        assert listener.get_message(timeout=5)["data"].decode() == ("nothing" if when == "never" else id)
    assert redis.get(Q + "processed") == b"1"
    assert redis.keys(Q + "t:*") + redis.keys(Q + "unique:*") + redis.keys(Q + "keys") == []
