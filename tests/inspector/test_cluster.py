from soloq import Client, Task, Unique
from soloq.inspector.inspector import Inspector
from tests.support.servers import ClusterSet


def test_the_inspector_reaches_every_shard_of_a_cluster(tmp_path):
    queues = list("abcdef")
    with ClusterSet(tmp_path, shards=2) as cluster, Client(cluster.url) as client:
        inspector = Inspector.on(client)
        client.enqueue_many(Task("t", queue=queue, unique=600) for queue in queues)
        client.enqueue_many(Task("s", queue=queue, unique=Unique.serial()) for queue in queues * 2)
        assert [(info.queue, info.size) for info in inspector.stats(memory=True)] == [(q, 3) for q in queues]
        assert len(inspector.histories()) == 6 and len(inspector.redis_info()) == 2
        assert [len(list(inspector.iter_keys(queue, "timed"))) for queue in queues] == [1] * 6
        for location in inspector.locations():
            primary = cluster.primary(location.queue)
            assert location.nodes[0].address.endswith(f":{primary.port}")
            with primary.client() as redis:
                assert location.slot == redis.execute_command("CLUSTER", "KEYSLOT", location.queue)
                redis.hset(f"asynq:{{{location.queue}}}:t:stray", "result", "x")
        repaired = [(d.queue, d.code) for d in inspector.diagnose(repair=True) if d.repaired]
        assert repaired == [(queue, "no_message") for queue in queues]

        for queue in queues:
            assert inspector.delete_queue(queue, force=True) == 3
        assert inspector.queues() == []
        client.enqueue(Task("t", queue="a", unique=600))
        assert inspector.queues() == ["a"]
