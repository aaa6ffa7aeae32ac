"""Apply each account's updates in order and one at a time, while different accounts run side by side.

Run it with: SOLOQ_URL=local python examples/account_updates.py
"""

from soloq import App, Unique, Worker, current

app = App(defaults={"queue": "accounts"})
balances = {"ada": 0, "bob": 0}
applied: set[str] = set()


@app.task(unique=Unique.serial(by="account"), retry_delay=0)
def post(account: str, cents: int) -> None:
    task = current()
    if cents == 500 and task.retried == 0:
        # The withdrawal behind this deposit waits for its retry.
        raise ConnectionError("the bank is unreachable")
    # In a real ledger, store the task's id in the same transaction, so that a rerun changes nothing.
    if task.id not in applied and balances[account] + cents >= 0:
        balances[account] += cents
        applied.add(task.id)


if __name__ == "__main__":
    updates = [("ada", 500), ("bob", 70), ("ada", -300), ("bob", -70), ("ada", -150), ("bob", 25)]
    app.client.enqueue_many(post.task(account, cents) for account, cents in updates)
    Worker(app, burst=True).run()
    print(f"{len(applied)} of {len(updates)} applied, balances: {balances}")
