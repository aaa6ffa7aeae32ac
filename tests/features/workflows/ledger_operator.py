"""Places orders, acts on them at random, and tells the ledger what it chose and how each order ended."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

from soloq import CursorExpiredError, RunCleanedUpError, SoloqError, StoreError, TaskHandle, TaskNotFoundError
from soloq.testing.timers import store_time
from tests.features.workflows.ledger_orders import EVENTS_OF_A_STEP

LIVE = "pending", "active", "scheduled", "retry"


@dataclass
class Order:
    number: int
    handle: TaskHandle
    ended: str | None = None
    """Its state, once the audit has seen that it has ended."""
    is_repeated: bool = False
    """Whether it may have been run again, by an operator or by its `max_retry`."""
    signals: list = field(default_factory=list)
    events: list = field(default_factory=list)


def path_of(task):
    """Nothing for a task that has no effect."""
    return tuple(json.loads(task.payload).get("path", ()))


class Operator:
    sees_every_ending = True
    """False under faults, where runs move between its looks, and streams can expire."""

    def __init__(self, app, workflow, queues, ledger, seed, chance):
        self.app, self.workflow, self.queues, self.ledger = app, workflow, queues, ledger
        self.store, self.inspector = app.client.store, app.inspector
        self.seed, self.chance = seed, chance
        self.orders, self.log, self.seen = [], [], Counter()
        for queue in queues:
            self.inspector.set_archive_limits(queue, max_count=2, max_cancelled=1)

    def note(self, what, *details):
        self.log.append(" ".join(map(str, (what, *details))))
        self.seen[what] += 1

    def enqueue(self):
        number, chance = len(self.orders), self.chance
        options = {"queue": chance.choice(self.queues), "tags": f"order:{number}", "retention": 10**7}
        if chance.random() < 0.2:
            options["deadline"] = datetime.fromtimestamp(store_time(self.store) + chance.uniform(1, 9), UTC)
        if retries := chance.random() < 0.3:
            options["max_retry"] = 2
        options |= {"task_id": f"order-{number}", "if_duplicate": "return"}
        handle = self.workflow.using(**options).enqueue(self.seed, (number, 0), [])
        self.orders.append(Order(number, handle, is_repeated=retries))
        self.note("enqueue", number, options)

    def tasks(self, states, **where):
        found = [
            task
            for queue in set(self.queues) & set(self.inspector.queues())
            for state in states
            for task in self.inspector.iter_tasks(queue, state, **where)
        ]
        return sorted(found, key=lambda task: (path_of(task), task.type, task.state))

    def operate(self):
        order = self.chance.choice(self.orders[-5:])
        actions = {self.cancel: 3, self.signal: 4, self.run_again: 6, self.act_on_a_step: 4}
        actions |= {self.act_on_many: 0.5, self.force: 1, self.rewind: 2, self.delete: 0.5}
        try:
            self.chance.choices(list(actions), actions.values())[0](order)
        except StoreError:
            self.note("lost track of", order.number)
            self.ledger.lost_track(order.number)
            order.is_repeated |= bool(order.ended)
            order.ended = None
        except SoloqError as refusal:
            self.note("refused", refusal)

    def cancel(self, order):
        how, handle = self.chance.choice(["cancel", "cancel twice", "archive", "cancel a tag"]), order.handle
        self.note(how, order.number)
        if how == "archive":
            self.inspector.archive_task(handle.queue, handle.id)
        elif how == "cancel a tag":
            for queue in self.chance.sample(self.queues, 2):
                self.inspector.apply_all("cancel", queue, tag=f"order:{order.number}")
        else:
            for _ in range(1 + (how == "cancel twice")):
                handle.cancel()

    def signal(self, order):
        for _ in range(self.chance.randint(1, 2)):
            order.handle.signal("go", value := len(order.signals), id=f"signal-{value}")
        order.signals.append(value)
        self.note("signal", order.number, value)

    def act_on_a_step(self, order):
        """Not on the body's own clean-up, which nothing would make up for."""
        tasks = self.tasks([*LIVE, "archived"], tag=f"order:{order.number}")
        if tasks := [task for task in tasks if task.type != "clean up" and task.id != order.handle.id]:
            task, action = (
                self.chance.choice(tasks),
                self.chance.choice(["cancel", "archive", "delete", "run", "reschedule"]),
            )
            # To run a failed step by hand, or to delete a child's journal, is to overrule its run.
            if task.state != "archived" or (action == "delete" and task.type != "order"):
                self.note(f"{action} a step", task.type, path_of(task), task.state, task.id)
                # Under faults it may have failed since it was listed.
                options = {"reschedule": {"delay": 1}, "run": {"state": task.state}}.get(action, {})
                getattr(self.inspector, f"{action}_task")(task.queue, task.id, **options)

    def act_on_many(self, order):
        action, state = self.chance.choice(["cancel", "archive", "run"]), self.chance.choice(LIVE)
        queue, type = self.chance.choice(self.queues), self.chance.choice(["order", "charge", "refund"])
        self.note("act on many", action, queue, state, type)
        self.inspector.apply_all(action, queue, state, type=type)

    def force(self, order):
        if runs := self.tasks(LIVE, tag=f"order:{order.number}", type="order"):
            self._force(self.chance.choice(runs))

    def _force(self, run):
        self.note("force", path := path_of(run))
        self.ledger.forced(path[:1] if len(path) == 2 else path)
        self.app.client.handle(run.id, run.queue).cancel(force=True)

    def delete(self, order):
        force = self.chance.random() < 0.5
        self.note("delete", order.number, force)
        self.inspector.delete_task(order.handle.queue, order.handle.id, force=force)
        if force:
            self.ledger.forced((order.number,))
        # Without force it must have ended, or have had no effect. The audit may not have seen that yet.
        elif not order.ended and self.sees_every_ending:
            self.ledger.run_vanished(order.number)
        order.ended = "deleted"

    def run_again(self, order):
        if order.ended == "completed" and self.chance.random() < 0.5:
            path, handle = path_of(order.handle.info()), order.handle
            self.inspector.run_task(handle.queue, handle.id, state=self.chance.choice(["completed", None]))
            self.note("run afresh", order.number)
            self.ledger.rewound((*path, 0, 0))
            self.revived(order)
        if order.ended != "archived":
            return
        if self.chance.random() < 0.2:
            self.note("edit", order.number)
            edited = self.workflow.task(self.seed, path_of(order.handle.info()), [-len(self.log)])
            self.inspector.update_payload(order.handle.queue, order.handle.id, edited)
            order.is_repeated = True
        self.note("run again", order.number)
        try:
            self.inspector.run_task(order.handle.queue, order.handle.id)
        except RunCleanedUpError:
            self.note("asked to choose")
            if self.chance.random() < 0.5:
                self.rewind(order)
                return
            self.note("resume")
            self.inspector.resume_run(order.handle.queue, order.handle.id)
            self.ledger.resumed(order.number)
        self.revived(order)

    def rewind(self, order):
        if order.ended not in ("archived", "completed") or self.tasks(LIVE, tag=f"order:{order.number}"):
            return
        steps_events = [event for event in order.events if event.kind == "data" and "part" in event.value]
        paths = {event.task_id: tuple(event.value["path"]) for event in steps_events}
        if steps := [step for step in order.handle.steps() if step.task_id in paths]:
            step, handle = self.chance.choice(steps), order.handle
            self.note("rewind", paths[step.task_id])
            self.inspector.rewind_run(handle.queue, handle.id, step.number)
            self.ledger.rewound(paths[step.task_id])
            self.revived(order)

    def revived(self, order):
        order.ended, order.is_repeated = None, True
        self.ledger.ran_again(order.number)

    # The audit.

    def undo_failed(self, **where):
        runs = self.tasks(["archived"], type="order", **where)
        return [run for run in runs if (run.last_error or "").startswith("UndoFailedError")]

    def finish_undoing(self):
        for run in self.undo_failed():
            self.note("finish undoing", path := path_of(run))
            self.inspector.run_task(run.queue, run.id)
            if len(path) == 2:
                self.revived(self.orders[path[0]])

    def force_held_reruns(self):
        """A run that is run again may add steps of both versions of the code, and then neither replays it."""
        for run in self.tasks(["retry"], type="order"):
            path = path_of(run)
            if (run.last_error or "").startswith("RunHeldError") and self.orders[path[0]].is_repeated:
                self._force(run)

    def audit(self, *, ended_too=False):
        for order in self.orders:
            if not order.ended or (ended_too and order.ended == "archived"):
                self.audit_order(order)

    def audit_order(self, order):
        try:
            info = order.handle.info()
            self.read_stream(order)
        except TaskNotFoundError:
            self.ledger.run_vanished(order.number)
            order.ended = "gone"
            return
        if info.state in LIVE:
            self.seen["held"] += (info.last_error or "").startswith("RunHeldError")
            return
        self.note(
            f"ended: {(info.last_error or info.state).partition(':')[0]}", order.number, info.last_error
        )
        end = order.events[-1]
        if end.kind != "end" or (end.value == "succeeded") != (info.state == "completed"):
            later = [event.kind for event in order.handle.stream(end.cursor, follow=False)]
            ends = [event.value for event in order.events if event.kind == "end"]
            said = f"{info.state} after {ends} and {end.kind}, with {later[-3:]} to come"
            self.ledger.find(f"its stream has the wrong end ({said})", order.number)
        if (info.last_error or "").startswith("RunCleanedUpError"):
            # It was forced during its clean-up, and has now refused to run again.
            self.ledger.forced((order.number,))
        if info.state == "archived":
            unfinished = [path_of(run) for run in self.undo_failed(tag=f"order:{order.number}")]
            self.ledger.run_failed(path_of(info), unfinished)
        else:
            self.audit_success(order, order.handle.result(0))
            self.seen["restarted"] += path_of(info)[1]
        order.ended = info.state

    def read_stream(self, order):
        # One that never emitted has no stream to go on from.
        after = order.events[-1].cursor if any(event.kind == "data" for event in order.events) else None
        try:
            order.events += order.handle.stream(after, follow=False)
        except CursorExpiredError:
            if self.sees_every_ending:
                self.ledger.find("its stream has a gap", order.number)
            order.events, order.is_repeated = list(order.handle.stream(follow=False)), True

    def audit_success(self, order, outcome):
        self.ledger.run_succeeded(order.number, outcome.ids)
        # A stream can expire, or lose events to a full Redis, before it is first read.
        has_start = order.events[0].kind == "data" and order.events[0].cursor.endswith("-1")
        if order.is_repeated or not (has_start or self.sees_every_ending):
            return
        if outcome.signals != order.signals[: len(outcome.signals)]:
            self.ledger.find("a signal was lost or read twice", order.number)
        stages, parts = [], defaultdict(list)
        for event in order.events:
            if event.kind == "retry":
                parts[event.task_id].clear()
            elif event.kind == "data" and "part" in event.value:
                parts[event.task_id].append(event.value["part"])
            # A child can be retried, so only the order's own stages come once.
            elif event.kind == "data" and event.task_id == order.handle.id:
                stages.append(tuple(event.value["stage"][1:]))
        lengths = Counter(restarts for restarts, _ in stages)
        if not stages or stages != [(n, stage) for n in range(len(lengths)) for stage in range(lengths[n])]:
            said = [(event.cursor, event.kind, event.value) for event in order.events]
            self.ledger.find(f"an event of the body was lost or repeated ({said})", order.number)
        whole = list(range(EVENTS_OF_A_STEP))
        # A child that fails mutes its open steps, and may still use their results when it is retried.
        own = {step.task_id for step in order.handle.steps()}.intersection(outcome.ids)
        if any(parts[id] != whole for id in own) and self.sees_every_ending:
            self.ledger.find("an event of a step was lost", order.number)
        if any(seen != whole[: len(seen)] for seen in parts.values()):
            self.ledger.find("an event of a step was repeated or out of order", order.number)
