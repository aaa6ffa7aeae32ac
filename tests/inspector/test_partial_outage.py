"""With one shard of a Cluster down, the rest can be seen and served."""

import pytest
from redis.crc import key_slot

from soloq import App, StoreUnavailableError, Task
from soloq.metrics import render
from soloq.store.connection.operation import ConnectionLost, Sleep
from soloq.store.operations.shards import probe
from soloq.web import Dashboard
from tests.cli.conftest import Soloq
from tests.support.servers import ClusterSet
from tests.support.workers import burst
from tests.web.visitor import Visitor

QUEUES = [f"q{n}" for n in range(6)]


@pytest.mark.parametrize("with_the_list", [False, True])
def test_the_other_shards_queues_are_shown_and_drained(tmp_path, with_the_list):
    with ClusterSet(tmp_path, "cluster-require-full-coverage no", shards=2) as cluster:
        url = f"{cluster.url}?timeout=3"
        app, ran = App(url), []
        app.handler("t")(lambda task: ran.append(task))
        app.client.enqueue_many(Task("t", queue=queue) for queue in QUEUES)
        lost = cluster.nodes[(key_slot(b"asynq:queues") >= 8192) == with_the_list]
        up = [queue for queue in QUEUES if cluster.primary(queue) is not lost]
        down = sorted(set(QUEUES) - set(up))
        assert up and down
        lost.kill()

        overview = app.inspector.overview()
        assert [(info.queue, info.pending, info.workers) for info in overview.queues] == [
            (q, 1, None) for q in up
        ]
        assert (overview.shards_down, overview.has_all_names) == ([lost.address], not with_the_list)
        assert overview.unreachable == ([] if with_the_list else down)

        stats = Soloq(url)("stats").stdout
        assert all(queue in stats for queue in up) and f"{lost.address} does not answer" in stats
        page = render(inspector=app.inspector).decode()
        assert "soloq_store_up 1.0" in page and "soloq_store_shards_down 1.0" in page
        assert f'asynq_queue_size{{queue="{up[0]}"}} 1.0' in page
        visitor = Visitor(Dashboard(app, auth="none"))
        assert "Part of the cluster is down" in visitor.open("/").text
        assert "This server does not answer" in visitor.open("/redis").text
        assert "ready" in visitor.open(f"/queue?queue={up[0]}").text

        with pytest.raises(StoreUnavailableError):
            burst(app, queues=["q*"])
        assert len(ran) == len(up)
        app.client.close()


def at_each_pause(operation, act):
    """`operation`, with a call of `act` wherever it waits to try again."""
    try:
        action = next(operation)
        while True:
            if isinstance(action, Sleep):
                act()
            try:
                action = operation.send((yield action))
            except ConnectionLost as lost:
                action = operation.throw(lost)
    except StopIteration as stop:
        return stop.value


@pytest.mark.parametrize("order", [1, -1])
def test_with_every_shard_down_the_first_to_return_is_enough(tmp_path, order):
    with ClusterSet(tmp_path, "cluster-require-full-coverage no", shards=2) as cluster:
        back, lost = cluster.nodes[::order]
        app = App(f"{cluster.url}?timeout=3")
        store = app.client.store
        lost.kill()
        back.freeze()
        shards = store.run(at_each_pause(probe(store), back.thaw))
        assert [[node.port for node in each] for each in (shards.up, shards.down)] == [
            [back.port],
            [lost.port],
        ]

        back.kill()
        with pytest.raises(StoreUnavailableError, match="refused"):
            store.run(probe(store))
        app.client.close()
