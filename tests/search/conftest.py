import pytest

from soloq import Task, Unique
from tests.cli.conftest import inspector, soloq  # noqa: F401
from tests.support.workers import Hand
from tests.web.conftest import browse, browser, visitor  # noqa: F401


@pytest.fixture
def order(client):
    """Order 1042 has eight tasks in four queues. Returns where its number is, by id."""

    def add(id, queue, payload=b"{}", **options):
        client.enqueue(Task("job", payload), queue=queue, task_id=id, **options)
        return Hand(client.store, queue)

    hand = add("charge", "pay", b'{"order":1042}', retention=600)
    hand.settle(*hand.claim())
    add("refund", "pay").settle(*hand.claim(), "archive", error="no such order: 1042")
    add("fraud", "pay").settle(*hand.claim(), "retry", error="order 1042 is locked")
    hand.settle(*hand.claim(), "retry", error="timeout", delay=9000)
    add("label", "ship", tags="order:1042").claim()
    add("track", "ship", fair_key=1042, delay=600)
    add("first", "mail", group="a")
    add("digest", "mail", group="orders/1042")
    add("order-1042", "default")
    add("index", "default", unique=Unique(key="order 1042"))
    add("other", "default", b'{"order":10425}')
    add("unrelated", "default", b'{"order":7}')
    return {
        "charge": "payload",
        "refund": "error",
        "fraud": "error",
        "label": "tag",
        "track": "fair key",
        "digest": "group",
        "order-1042": "id",
        "index": "uniqueness key",
    }
