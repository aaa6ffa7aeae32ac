import pytest

from soloq import StoreError, Task, Worker
from tests.support.workers import burst


@pytest.fixture(autouse=True)
def _one_task(app):
    app.handler("t")(lambda task: None)
    app.client.enqueue(Task("t"))


@pytest.mark.parametrize("stored", [None, 1, 2])
def test_a_worker_raises_the_number_so_that_older_workers_stop(app, redis, stored):
    if stored:
        redis.set("asynq:format", stored)
    burst(app)
    assert redis.mget("asynq:format", "asynq:{default}:processed") == [b"2", b"1"]


@pytest.mark.parametrize("stored", [b"3", b"10", b"2.0-beta"])
def test_a_worker_and_the_doctor_refuse_a_newer_format_and_change_nothing(app, redis, stored):
    redis.set("asynq:format", stored)
    before = {key: redis.dump(key) for key in redis.scan_iter()}
    with pytest.raises(StoreError, match=f"format '{stored.decode()}'.*up to 2. Upgrade soloq"):
        burst(app)
    (error,) = [found for found in app.inspector.diagnose(repair=True) if found.level == "error"]
    assert "Upgrade soloq" in error.text
    assert {key: redis.dump(key) for key in redis.scan_iter()} == before


def test_a_running_worker_stops_when_the_format_becomes_newer(app, redis, monkeypatch):
    monkeypatch.setattr("soloq.worker.maintenance.format_watch.CHECK_EVERY", 0.05)
    app.handler("upgrade")(lambda task: redis.set("asynq:format", 3) and None)
    app.client.enqueue(Task("upgrade"))
    with pytest.raises(StoreError, match=r"format '3'.*Upgrade soloq"):
        Worker(app).run()
