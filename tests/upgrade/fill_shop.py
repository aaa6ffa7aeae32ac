"""Run by record.py under 0.2.0: fills a store and a database, and dies while a step runs."""

import json
import os
import socket
import sys
import threading

from sqlalchemy.orm import Session

from soloq import Worker
from soloq.contrib.sqlalchemy import enqueue_on_commit
from tests.support.servers import wait_for
from tests.upgrade import released
from tests.upgrade.shop import build

assert released.is_imported()
socket.gethostname = lambda: "old-host"
url, database = sys.argv[1:]
effects, runs, crashing = [], {}, threading.Event()


def effect(what, order):
    if (what, order) == ("charge", "crashed"):
        crashing.set()
        threading.Event().wait()
    if what == "ship" and order in ("failed", "refunded", "broken basket a"):
        raise ValueError("out of stock")
    if (what, order) == ("charge", "retrying"):
        raise ValueError("the bank is closed")
    effects.append(f"{what} {order}")


shop = build(url, database, effect)
shop.metadata.create_all(shop.engine)
inspector = shop.app.inspector


def start(workflow, order, *arguments):
    runs[order] = workflow.enqueue(order, *arguments)
    return runs[order]


def drain(*queues):
    Worker(shop.app, queues=list(queues), burst=True).run()


start(shop.buy, "completed")
start(shop.buy, "failed")
start(shop.buy, "retrying")
start(shop.approve, "waiting")
start(shop.approve, "signalled early").signal("packed", {"by": "ada"})
start(shop.approve, "half approved").signal("approved", 1)
start(shop.refundable, "refunded").signal("packed")
start(shop.trial, "sleeping")
for order in "cancelled", "refunding", "to cancel":
    start(shop.refundable, order)
start(shop.basket, "broken basket")
drain("default", "media", "bank")
runs["cancelled"].cancel()
drain("default", "media", "bank")

inspector.pause("bank")
runs["refunding"].cancel()
start(shop.gallery.using(queue="idle"), "undelivered", ["u1.jpg", "u2.jpg"])
start(shop.gallery, "sharing", ["shared.jpg", "own.jpg"])
start(shop.gallery, "joining", ["shared.jpg"])
start(shop.basket.using(tags=["order:9"], fair_key="acme"), "basket")
for _ in range(2):
    drain("default", "idle")
# These steps end while their run's queue has no worker, so their outcomes are not delivered.
for task in inspector.iter_tasks("media", "pending"):
    if b"u1" not in task.payload and b"u2" not in task.payload:
        inspector.reschedule_task("media", task.id, delay=600)
drain("media")

inspector.set_limit("crm", "acme", concurrent=1)
inspector.pause_limit("crm", "globex")
for n in range(3):
    shop.sync.enqueue("globex", n)
for page in range(1, 4):
    shop.convert.using(tags=["upload:17"]).enqueue("globex", page)
shop.convert.enqueue("acme", 1)
shop.convert.using(priority=10).enqueue("globex", 99)
shop.convert.using(tags=["upload:18"]).enqueue("initech", 1)

start(shop.buy, "crashed")
worker = Worker(shop.app, queues=["default"])
threading.Thread(target=worker.run, daemon=True).start()
assert crashing.wait(30)
wait_for(lambda: inspector.limit("crm").waiting == 3, "the limit's waiters")
worker.quiet()
wait_for(lambda: inspector.servers()[0].status != "active", "the worker to stop claiming")
start(shop.buy, "not started")

# A producer that cannot reach Redis leaves its rows unsent.
offline = build(f"unix://{database}.no-socket", database, effect)
with Session(offline.engine) as session, session.begin():
    for n in range(3):
        enqueue_on_commit(session, offline.notify.using(headers={"shop": "ü"}), "unsent", n)
    enqueue_on_commit(session, offline.buy.using(task_id="from the outbox"), "from the outbox")

tasks = {order: [run.queue, run.id, run.info().state] for order, run in runs.items()}
print(json.dumps({"runs": tasks, "effects": effects}), flush=True)
os._exit(0)
