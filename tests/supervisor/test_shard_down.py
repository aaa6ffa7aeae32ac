"""A Cluster that goes on serving while one of its shards is down, or its queues move."""

import itertools
import signal

import pytest

from soloq import Client
from tests.supervisor.command import send
from tests.support.servers import ClusterSet, wait_for

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with ClusterSet(folder, "cluster-require-full-coverage no", shards=2) as servers:
        yield servers


@pytest.fixture
def cluster(shared_cluster):
    for node in shared_cluster.nodes:
        if node.process.poll() is not None:
            node.start()
        node.client().flushall()
    shared_cluster.settle()
    return shared_cluster


@pytest.fixture
def queues(cluster, scene):
    """One on a shard that stays, and one on the shard that holds the first slot."""
    doomed = cluster.nodes[0]
    names = (f"q{n}" for n in itertools.count())
    well = next(name for name in names if cluster.primary(name) is not doomed)
    lost = next(name for name in names if cluster.primary(name) is doomed)
    scene.env["SOLOQ_URL"] = cluster.url
    with Client(cluster.url) as scene.client:
        yield well, lost


def test_a_worker_starts_and_serves_the_other_shards_and_then_the_one_that_returns(cluster, scene, queues):
    well, lost = queues
    task = scene.enqueue("quick", queue=well)
    cluster.nodes[0].kill()
    worker = scene.start("-q", lost, "-q", well)
    scene.reaches(task, "completed")
    assert worker.records(f"{cluster.nodes[0].address} does not answer")
    cluster.nodes[0].start()
    scene.reaches(scene.enqueue("quick", queue=lost), "completed")


def test_tasks_whose_limit_is_on_a_dead_shard_leave_their_slots_to_others(cluster, scene, queues):
    well, lost = queues
    limited = [scene.enqueue("limited", queue=well) for _ in range(30)]
    plain = scene.enqueue("quick", queue=well)
    cluster.nodes[0].kill()
    # A limit's name gives its slot, as a queue's does.
    scene.start("-q", well, "-c2", SOLOQ_TEST_LIMIT=lost, SOLOQ_URL=cluster.url + "?timeout=2")
    scene.reaches(plain, "completed")
    cluster.nodes[0].start()
    assert [scene.reaches(task, "completed").retried for task in limited] == [0] * 30


def test_a_crash_is_recovered_at_once_although_the_queue_has_moved_since_the_last(cluster, scene, queues):
    queue, _ = queues
    worker = scene.start("-q", queue)
    scene.reaches(scene.enqueue("die", queue=queue, max_retry=0), "archived")
    cluster.migrate(queue)
    scene.reaches(scene.enqueue("die", queue=queue, max_retry=0), "archived")
    wait_for(lambda: len(worker.records("tasks to be recovered: 1")) == 2, "both to be logged", timeout=5)


def test_the_supervisor_renews_and_recovers_tasks_on_the_other_shards(cluster, scene, queues):
    well, lost = queues
    worker = scene.start("-q", lost, "-q", well)
    scene.running("hold the lock", queue=well, max_retry=0)
    cluster.nodes[0].kill()
    redis = cluster.nodes[1].client()

    def lease_end():
        return redis.zrange(f"asynq:{{{well}}}:lease", 0, 0, withscores=True)[0][1]

    first = lease_end()
    wait_for(lambda: lease_end() > first, "the lease to be renewed", timeout=9)
    send(worker.serving(), signal.SIGKILL)
    wait_for(lambda: worker.records("tasks to be recovered: 1"), "the task to be given up", timeout=9)
