"""Kill a worker while it holds tasks that it has claimed ahead."""

import time
from uuid import uuid4

from soloq import Client, Inspector, Task
from tests.chaos import ledger
from tests.chaos.deployment import PATIENCE, eventually
from tests.chaos.faults import fault
from tests.chaos.faults.processes import insist
from tests.supervisor.command import WorkerCommand

# A task with one retry can be hit by two of them, and the last is recovered by its lease.
_KILLS = "1.process", "2.process", "3.supervisor"
_BURST, _LONGEST = 600, 30


@fault("kill a worker that has claimed ahead", "store", is_long=True)
def kill_while_ahead(store, strike):
    queue, folder = f"quick-{uuid4().hex[:8]}", store.folder.parent
    (kills := folder / queue).mkdir()
    for name in _KILLS:
        (kills / name).touch()
    # Over a slow link a worker does not claim ahead.
    url = store.server.url if store.server else store.url
    env = {"SOLOQ_URL": url, ledger.FOLDER: str(folder), "SOLOQ_CHAOS_QUEUE": queue}
    env["SOLOQ_CHAOS_KILLS"] = str(kills)
    options = "--processes=1", "--concurrency=1", f"--lease={min(strike.lease, 5)}"
    type, ids, workers = strike.chance.choice(["quick", "quick async"]), [], []

    def has_drained():
        if not workers or workers[-1].process.poll() is not None:
            workers.append(WorkerCommand(folder / f"{queue}.log", "tests.chaos.quick:app", *options, env=env))
            kills.with_suffix(".pid").write_text(str(workers[-1].pid))
        info = inspector.queue_info(queue)
        return info.size == info.archived

    with Client(store.url, redis_timeout=PATIENCE) as client:
        inspector = Inspector.on(client)
        try:
            while any(kills.iterdir()) and time.time() < strike.began + _LONGEST:
                ids += (new := [f"{queue}-{len(ids) + number}" for number in range(_BURST)])
                # Last tries must never be claimed ahead. They also stop a worker from doing so for a while.
                retries = strike.chance.choices([0, 1, 2], [3 * (len(ids) == _BURST), 9, 1], k=_BURST)
                tasks = [Task(type, task_id=id, max_retry=n) for id, n in zip(new, retries, strict=True)]
                insist(client.enqueue_many, tasks, queue=queue, if_duplicate="return")
                eventually(has_drained, "quick tasks to drain")
        finally:
            for worker in workers:
                worker.kill()
        strike.ledger.write(ledger.Burst(ids, [task.id for task in inspector.iter_tasks(queue, "archived")]))
        insist(inspector.delete_queue, queue, force=True)
