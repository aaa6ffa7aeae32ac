"""Workflows on a Cluster and on Sentinel."""

import pytest

from soloq import flow
from tests.features.workflows.conftest import Shop
from tests.support import audit, workflow_audit
from tests.support.servers import ClusterSet, SentinelSet, wait_for
from tests.support.workers import serving


def declare(app, ran):
    @app.task(queue="b", unique=True)
    async def square(n: int) -> int:
        ran.append(n)
        return n * n

    @app.workflow(queue="c")
    async def child(n: int) -> int:
        return sum(await flow.all([square.run(n), square.using(queue="a").run(n + 1)]))

    @app.workflow(queue="a", retention=60)
    async def parent() -> list[int]:
        first = await flow.all(child.run(n) for n in (1, 3))
        return [*first, await square.run(await flow.signal("n"))]

    return parent


def test_steps_work_across_the_slots_of_a_cluster(new_app, tmp_path, ran):
    with ClusterSet(tmp_path) as cluster:
        assert len({cluster.primary(queue) for queue in "abc"}) == 3
        app = new_app(cluster.url)
        parent = declare(app, ran)
        with serving(app):
            run = parent.enqueue()
            run.signal("n", 9)
            assert (run.result(20), sorted(ran)) == ([5, 25, 81], [1, 2, 3, 4, 9])
            for primary in cluster.primaries():
                with primary.client() as node:
                    wait_for(lambda: not workflow_audit.leftovers(node), "the deliveries to be confirmed")
                    assert audit.problems(node) == []
        assert (app.inspector.queues(), len(run.steps())) == (["a", "b", "c"], 4)
        app.client.close()


@pytest.mark.long
def test_races_restarts_and_undos_work_on_a_cluster(new_app, tmp_path, ran):
    with ClusterSet(tmp_path) as cluster:
        do = Shop(new_app(cluster.url), "b", ran)
        do.slow.add("slow")

        async def order(life: int) -> None:
            await flow.first(quick=do("quick", queue="c"), slow=do("slow"))
            if not life:
                await workflow.restart(1)
            await flow.start(do("mail"), detach=True)
            await do.charge()
            await flow.signal("never")

        workflow = do.workflow(order, queue="a")
        with serving(do.app, queues=["a", "b", "c"]):
            run = workflow.enqueue(0)
            wait_for(lambda: "charge" in ran, "the charge")
            run.cancel()
            wait_for(lambda: run.info().ended, "the undo")
        assert sorted(ran) == ["charge", "mail", "quick", "quick", "refund"]
        do.app.client.close()


def test_a_run_waits_through_a_sentinel_failover(new_app, tmp_path, ran):
    with SentinelSet(tmp_path) as sentinels:
        app = new_app(sentinels.url)
        parent = declare(app, ran)
        with serving(app):
            run = parent.enqueue()
            wait_for(lambda: [step.kind for step in run.steps()][2:], "the wait for the signal")
            old = sentinels.primary()
            with old.client() as primary:
                primary.publish("after the run's writes", "")
                assert primary.wait(1, 5000) == 1
            sentinels.failover()
            old.kill()
            run.signal("n", 9)
            assert run.result(30) == [5, 25, 81]
        app.client.close()
