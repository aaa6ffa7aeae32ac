"""An app of quick tasks, for a worker with one slot. It dies when it holds tasks that it has not begun.

A handler does the killing, so the slot is taken at that moment, and every other claim is one made ahead.
"""

import os
import signal
import time
from pathlib import Path

import soloq
from tests.chaos.ledger import Ledger, QuickKill, QuickStart

app, ledger, _began = soloq.App(retry_delay=0), Ledger(), set()
_QUEUE, _ORDERS = os.environ["SOLOQ_CHAOS_QUEUE"], Path(os.environ["SOLOQ_CHAOS_KILLS"])


def _begin(task):
    ledger.write(QuickStart(id := soloq.current().id, os.getpid(), soloq.current().retried))
    _began.add(id)
    if len(_began) % 450 == 0:
        # The tasks behind it go back to their queue, even if this blocks the event loop.
        time.sleep(0.08)
    if len(_began) % 25 or not (order := min(_ORDERS.iterdir(), default=None)):
        return
    store = app.client.store
    held = store.run(store.command("LRANGE", store.queue_key(_QUEUE, "active"), 0, -1))
    if waiting := sorted({id.decode() for id in held} - _began):
        ledger.write(QuickKill(waiting))
        order.unlink()
        if order.suffix == ".supervisor":
            os.kill(int(_ORDERS.with_suffix(".pid").read_text()), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


app.handler("quick", queue=_QUEUE)(_begin)


@app.handler("quick async", queue=_QUEUE)
async def _begin_on_the_loop(task):
    _begin(task)
