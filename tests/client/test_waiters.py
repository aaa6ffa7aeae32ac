"""Any number of callers share a few connections."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from soloq import ResultTimeoutError, StoreError, Task, TaskNotFoundError
from soloq.client import handle as handle_module
from soloq.client import result_poller
from tests.support.servers import calls_of, wait_for
from tests.support.workers import burst


def echoes(app, remote, count):
    app.handler("echo")(lambda task: task.payload)
    return remote.client.enqueue_many(Task("echo", b"%d" % n, retention=60) for n in range(count))


def awaited(redis, handles):
    with redis.pipeline(transaction=False) as pipeline:
        for handle in handles:
            pipeline.hexists(f"asynq:{{default}}:t:{handle.id}", "awaited")
        return all(pipeline.execute())


def test_two_thousand_coroutines_wait_for_results(app, remote, proxy, redis):
    async def main():
        return await asyncio.gather(*(handle.aresult(timeout=60) for handle in handles))

    handles = echoes(app, remote, 2000)
    with ThreadPoolExecutor() as pool:
        results = pool.submit(asyncio.run, main())
        wait_for(lambda: awaited(redis, handles), "all to wait")
        burst(app)
    assert results.result() == [b"%d" % n for n in range(2000)]
    assert proxy.connections <= 20


def test_two_hundred_threads_wait_for_results_from_afar(app, remote, proxy, redis):
    handles, proxy.delay = echoes(app, remote, 200), 0.02
    with ThreadPoolExecutor(200) as pool:
        results = pool.map(lambda handle: handle.result(timeout=60), handles)
        wait_for(lambda: awaited(redis, handles), "all to wait")
        burst(app)
    assert list(results) == [b"%d" % n for n in range(200)]
    assert proxy.connections <= 40


def test_cancelling_some_requests_on_a_shared_connection_leaves_the_others_their_own_replies(
    app, remote, proxy
):
    async def main():
        await remote.client.aping()
        with proxy.held():
            jobs = [asyncio.create_task(handle.ainfo()) for handle in handles]
            await asyncio.sleep(0.01)
            for job in jobs[::3]:
                job.cancel()
        await asyncio.wait(jobs)
        return [None if job.cancelled() else job.result().id for job in jobs]

    handles = echoes(app, remote, 100)
    assert asyncio.run(main()) == [handle.id if n % 3 else None for n, handle in enumerate(handles)]


async def waiting(redis, handles):
    jobs = [asyncio.create_task(handle.aresult(timeout=60)) for handle in handles]
    await asyncio.to_thread(wait_for, lambda: awaited(redis, handles), "all to wait")
    return jobs


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(handle_module, "_POLL_EVERY", 0.02)


@pytest.mark.usefixtures("quick_polls")
def test_coroutines_share_one_poll_which_finds_an_end_that_was_not_announced(app, remote, redis):
    async def main():
        jobs = await waiting(redis, handles)
        scripts, reads = calls_of(redis, "evalsha"), calls_of(redis, "hmget")
        await asyncio.to_thread(wait_for, lambda: calls_of(redis, "hmget") > reads + 6000, "ten polls")
        # Each waiter also reads its task again once the channel is subscribed.
        assert calls_of(redis, "evalsha") - scripts < 1000

        # The first would be next to poll for the others.
        jobs[0].cancel()
        with redis.pipeline() as silently:
            silently.lrem("asynq:{default}:pending", 0, handles[-1].id)
            silently.delete(f"asynq:{{default}}:t:{handles[-1].id}").execute()
        with pytest.raises(TaskNotFoundError):
            await asyncio.wait_for(jobs[-1], 30)
        with pytest.raises(ResultTimeoutError):
            await handles[1].aresult(timeout=0.05)
        assert not any(job.done() for job in jobs[1:-1])

    handles = echoes(app, remote, 600)
    asyncio.run(main())
    assert not result_poller._pollers


@pytest.mark.usefixtures("quick_polls")
def test_every_waiter_hears_that_the_shared_poll_failed(app, remote, redis, monkeypatch):
    def fail(*_, **__):
        raise StoreError("down")

    async def main():
        jobs = await waiting(redis, handles)
        monkeypatch.setattr(remote.client.store, "call", fail)
        return await asyncio.wait_for(asyncio.gather(*jobs, return_exceptions=True), 30)

    handles = echoes(app, remote, 20)
    assert {type(error) for error in asyncio.run(main())} == {StoreError}
