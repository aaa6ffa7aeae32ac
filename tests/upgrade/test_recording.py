"""A store that a release filled, and whose worker was killed, is finished by today's code."""

import subprocess
import sys
from collections import defaultdict

import pytest

from soloq import DuplicateTaskError, Task, TaskFailedError, TaskIDConflictError, TaskState
from tests.support.servers import wait_for
from tests.support.workers import advance, serving
from tests.upgrade import application, recording, released
from tests.upgrade.application import DAY, HOUR, TYPED_ARGUMENTS, Address


@pytest.fixture(params=["0.1.0", "0.2.0"])
def old(request, redis, url):
    """The application on the recorded store, at the moment of the recording."""
    runs = []
    old = application.build(url, lambda *run: runs.append(run))
    old.runs, old.store = runs, old.app.client.store
    old.tasks, old.store.session.clock.offset_us = recording.load(f"tasks-{request.param}", redis)

    def handle(label):
        queue, id, _ = old.tasks[label]
        function = getattr(old, label.split()[0], None)
        return function.using(queue=queue).handle(id) if function else old.app.client.handle(id, queue)

    old.handle = handle
    yield old
    old.store.session.clock.offset_us = 0
    old.app.client.close()


def test_every_task_is_read_as_it_was_stored(old):
    recorded = {label: state for label, (_, _, state) in old.tasks.items()}
    assert set(recorded.values()) >= set(TaskState)
    assert {label: old.handle(label).info().state for label in recorded} == recorded

    assert old.handle("plain done 0").result() == "plain done 0"
    assert old.handle("typed done").result() == Address("High Street", 1)
    with pytest.raises(TaskFailedError, match="never"):
        old.handle("plain broken 0").result()
    failing, later = old.handle("plain failing 0").info(), old.handle("plain later 0").info()
    assert failing.retried == 1 and "not now" in failing.last_error and "in work" in failing.traceback
    assert (later.timeout, later.max_retry, later.retention) == (1.5, 3, 7 * DAY)
    assert old.handle("plain running 0").info().progress.message == "under way"
    assert old.handle("limited running 1").info().waits_for_limit
    assert old.handle("latest absorbing 1").info().id == old.handle("latest absorbing 0").id

    inspector = old.app.inspector
    line = inspector.key(old.serial.task("running"))
    assert [line.holder, *line.followers] == [old.handle(f"serial running {n}").id for n in range(3)]
    assert inspector.queue_info("paused").paused
    for state in "pending", "active", "scheduled", "retry", "archived", "completed":
        ids = {id for queue, id, its_state in old.tasks.values() if (queue, its_state) == ("default", state)}
        listed = {task.id for task in inspector.iter_tasks("default", state)}
        assert listed == ids - {old.handle("latest absorbing 1").id}
        assert getattr(inspector.queue_info("default"), state) == len(listed)


def test_held_and_cooling_keys_still_refuse(old):
    held = [(type, key) for type in ("unique", "timed", "once") for key in ("waiting", "running", "failing")]
    for type, key in [*held, ("once", "done"), ("timed", "broken")]:
        with pytest.raises(DuplicateTaskError) as refusal:
            getattr(old, type).enqueue(key)
        assert refusal.value.task_id == old.handle(f"{type} {key} 0").id
    with pytest.raises(DuplicateTaskError):
        old.typed.enqueue(**TYPED_ARGUMENTS)
    with pytest.raises(TaskIDConflictError):
        old.app.client.enqueue(Task("other"), task_id="invoice-42")

    for label in "latest waiting 0", "latest running 1", "debounce quiet 0", "debounce running 1":
        type, key, _ = label.split()
        newer = getattr(old, type).enqueue(key, 9)
        assert (newer.outcome, newer.id) == ("replaced", old.handle(label).id)
    assert old.serial.enqueue("waiting", 2).info().waits_for_key
    assert old.spaced.enqueue("DONE", 1).info().state == "scheduled"
    for type, key in ("unique", "done"), ("timed", "done"), ("unique", "broken"), ("once", "broken"):
        assert getattr(old, type).enqueue(key).outcome == "created"
    advance(old.store, DAY)
    assert old.once.enqueue("done").outcome == "created"


def test_the_work_is_finished_once_and_in_order(old):
    live = [label for label, (*_, state) in old.tasks.items() if state not in ("archived", "completed")]
    members = [label for label in live if "member" in label]
    old.app.inspector.resume("paused")
    old.app.inspector.run_task("default", old.handle("plain shelved 0").id)

    def finishes(*labels):
        wait_for(lambda: all(old.handle(label).info().state == "completed" for label in labels), labels)

    advance(old.store, 60)
    with serving(old.app, queues=["default", "paused"]):
        finishes("plain waiting 0", "plain running 0", "limited running 2")
        assert not {"rated", "digest"} & {type for type, _, _ in old.runs}
        assert old.handle("plain failing 0").info().state == "retry"
        advance(old.store, HOUR)
        finishes(*(label for label in live if label not in members))
        # The last member joined its group a minute after the recording.
        wait_for(lambda: {"digest", "tick"} <= {type for type, _, _ in old.runs}, "the digest and the tick")

    runs = defaultdict(list)
    for type, key, n in old.runs:
        runs[type if type in ("typed", "tick") else f"{type} {key}"].append(
            (key, n) if type == "typed" else n
        )
    ticks = runs.pop("tick")
    assert len(set(ticks)) == len(ticks) and all(tick % HOUR == 0 for tick in ticks)
    assert runs == {
        **{label[:-2]: [0] for label in live if label.endswith(" 0") and label not in members},
        # A task that must run again takes the arguments of its follow-up.
        **{f"{type} running": [1] for type in ("latest", "spaced", "debounce")},
        "latest absorbing": [1],
        "serial running": [0, 1, 2],
        "serial failing": [0, 1],
        "serial waiting": [0, 1],
        "limited running": runs["limited running"],
        "rated calls": [2],
        "plain shelved": [0],
        "digest digest:a": [[0, 1, 2, 3]],
        "typed": [(TYPED_ARGUMENTS, 3)],
        "raw 00fe": [{"tenant": "ü"}],
    }
    assert sorted(runs["limited running"]) == [0, 1, 2]
    assert old.handle("serial running 2").result() == "serial running 2"
    assert old.handle("latest absorbing 1").result() == "latest absorbing 1"
    assert old.handle("typed waiting").result() == Address("High Street", 3)
    assert old.handle("raw").result() == b"\xfe\x00"
    assert list(old.app.inspector.iter_keys("default")) == []


@pytest.mark.skipif(sys.version_info < (3, 12), reason="django.tasks needs Python 3.12")
def test_django_tasks_and_their_results(old, url):
    offset = str(old.store.session.clock.offset_us)
    command = [sys.executable, "-m", "tests.upgrade.django_site", "finish", url, offset]
    subprocess.run(command, cwd=released.ROOT, check=True, timeout=60)
