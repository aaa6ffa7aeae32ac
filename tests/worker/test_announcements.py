"""Idle workers are woken only for tasks that are left for them."""

import pytest

from soloq import Task, Unique
from soloq.store.operations.exchange import exchange


@pytest.mark.parametrize(("wanted", "paused", "woken"), [(1, False, 0), (0, False, 1), (1, True, 1)])
def test_the_next_in_a_line_is_announced_unless_the_same_call_claims_it(
    app, client, hand, redis, wanted, paused, woken
):
    store = client.store
    client.enqueue_many(Task("t", unique=Unique.serial()) for _ in range(2))
    finished = hand.claim()
    if paused:
        app.inspector.pause("default")
    channel = store.queue_key("default", "ready")
    with redis.pubsub() as listener:
        listener.subscribe(channel)
        assert listener.get_message(timeout=10)["type"] == "subscribe"
        exchanged = store.run(exchange(store, "default", "hand", finished, wanted))
        redis.publish(channel, "end")
        heard = list(iter(lambda: listener.get_message(timeout=10)["data"], b"end"))
    assert (len(exchanged.ids), len(heard)) == (1 - woken, woken)
