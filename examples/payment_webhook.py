"""A payment provider delivers each webhook at least once. Credit each payment once.

Run it with: SOLOQ_URL=local python examples/payment_webhook.py
"""

import sqlite3
import uuid
from datetime import timedelta

from soloq import App, Unique, Worker

app = App(defaults={"queue": "payments"})
books = sqlite3.connect(":memory:")
books.execute("CREATE TABLE credits (event_id TEXT PRIMARY KEY, cents INTEGER)")


# The period should outlast the provider's redeliveries.
@app.task(unique=Unique.once_per(timedelta(days=3), by="event_id"), if_duplicate="return")
async def credit(event_id: str, cents: int) -> None:
    # A worker can die after this commit and before it reports success. The primary key covers that rerun.
    with books:
        books.execute("INSERT OR IGNORE INTO credits VALUES (?, ?)", (event_id, cents))
    print(f"credited {cents} cents")


def receive_webhook(event: dict) -> str:
    """Call this from the web view, and answer 200 whatever the outcome."""
    return credit.enqueue(event["id"], event["amount"]).outcome


if __name__ == "__main__":
    event = {"id": f"evt_{uuid.uuid4().hex}", "amount": 1999}
    print("first delivery:", receive_webhook(event))
    print("again, while it waits:", receive_webhook(event))
    Worker(app, burst=True).run()
    print("again, after it ran:", receive_webhook(event))
