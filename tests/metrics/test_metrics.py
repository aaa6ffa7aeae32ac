import json
import re
import subprocess
import sys
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from soloq import Limit, Task, Unique, Worker
from soloq.inspector.inspector import Inspector
from soloq.metrics import QueueCollector, Timings, merge, render
from tests.support.servers import free_port


def samples(page):
    families = text_string_to_metric_families(page.decode())
    return {(s.name, *dict(sorted(s.labels.items())).values()): s.value for f in families for s in f.samples}


def observed_burst(app):
    timings, worker = Timings(), Worker(app, burst=True)
    worker.observers.append(timings.observe)
    worker.run()
    return timings.snapshot()


def test_queue_metrics_have_asynqs_names_and_the_values_that_go_reads(app, hand, go):
    app.client.enqueue_many(
        [Task("t", retention=99)] * 9 + [Task("t", delay=99)] * 2 + [Task("t", group="g")]
    )
    done, retried, archived, _ = hand.claim(4)
    hand.settle(done), hand.retry(retried), hand.archive(archived)
    go.PauseQueue("default")
    info, page = go.GetQueueInfo("default"), render(inspector=app.inspector)
    found = {key: value for key, value in samples(page).items() if key[0].startswith("asynq_")}
    assert found.pop(("asynq_queue_latency_seconds", "default")) >= info.Latency - 0.001 > -0.001
    assert found.pop(("asynq_queue_memory_usage_approx_bytes", "default")) > 0
    states = "Active", "Pending", "Scheduled", "Retry", "Archived", "Completed"
    assert found == {
        **{("asynq_tasks_enqueued_total", "default", s.lower()): getattr(info, s) for s in states},
        ("asynq_queue_size", "default"): info.Size,
        ("asynq_queue_paused_total", "default"): 1,
        ("asynq_tasks_processed_total", "default"): info.ProcessedTotal,
        ("asynq_tasks_failed_total", "default"): info.FailedTotal,
    }
    assert (info.Size, info.ProcessedTotal, info.FailedTotal) == (12, 3, 2)
    assert b"# TYPE asynq_tasks_enqueued_total gauge" in page
    assert b"# TYPE asynq_tasks_failed_total counter" in page


def test_one_figure_counts_all_that_could_run_now(app, hand, advance):
    def runnable():
        return samples(render(inspector=app.inspector))["soloq_tasks_runnable", "default"]

    app.client.enqueue_many(Task("t", fair_key=f"tenant{n % 3}") for n in range(100))
    app.client.enqueue_many([Task("t", priority=5), Task("t", delay=5), Task("t", delay=500)])
    app.client.enqueue_many([Task("t", unique=Unique.serial())] * 3)
    hand.claim(2)
    assert runnable() == 102
    advance(10)
    assert runnable() == 103
    app.inspector.pause("default")
    assert runnable() == 2


def test_deduplicated_enqueues_are_counted_and_odd_names_stay_text(app):
    odd = 'a"b\\} 1'
    app.client.enqueue_many([Task(odd, unique=True)] * 3 + [Task("sync", unique=Unique.latest())] * 4)
    found = samples(render(inspector=app.inspector))
    assert found["soloq_enqueues_deduplicated_total", "refused", "default", odd] == 2
    assert found["soloq_enqueues_deduplicated_total", "replaced", "default", "sync"] == 3


def test_an_outage_shows_as_a_metric_and_registering_reads_nothing():
    with Inspector(f"redis://127.0.0.1:{free_port()}", redis_timeout=0.05) as inspector:
        assert samples(render(inspector=inspector)) == {("soloq_store_up",): 0}
    CollectorRegistry(auto_describe=True).register(QueueCollector(Inspector()))


def test_an_outage_is_reported_without_waiting_out_the_redis_timeout():
    with Inspector(f"redis://127.0.0.1:{free_port()}", redis_timeout=86400) as inspector:
        assert samples(render(inspector=inspector)) == {("soloq_store_up",): 0}


def test_attempts_are_timed_by_outcome_and_those_that_never_ran_are_not(app, advance):
    app.handler("ok")(lambda task: None)
    app.handler("bad")(lambda task: 1 / 0)
    app.handler("rated", limit=Limit("l", rate=1, per=999))(lambda task: None)
    app.client.enqueue_many(
        [*map(Task, ["ok", "ok", "bad", "rated", "rated", "unknown"]), Task("bad", max_retry=0)]
    )
    advance(100)
    found = samples(render(json.loads(json.dumps(observed_burst(app)))))
    assert {key[1:]: value for key, value in found.items() if key[0] == "soloq_task_run_seconds_count"} == {
        ("success", "default", "ok"): 2,
        ("success", "default", "rated"): 1,
        ("retry", "default", "bad"): 1,
        ("archived", "default", "bad"): 1,
    }
    waits = [
        found["soloq_task_wait_seconds_bucket", bound, "default", "ok"] for bound in ("60.0", "300.0", "+Inf")
    ]
    assert waits == [0, 2, 2]
    assert 200 <= found["soloq_task_wait_seconds_sum", "default", "ok"] < 600


def timed(types):
    timings = Timings()
    for type in types:
        claim = SimpleNamespace(queue="q", local_time=0)
        timings.observe(SimpleNamespace(claim=claim, type=type, outcome=None, waited=1))
    return timings.snapshot()


def test_snapshots_add_up():
    found = samples(render(merge([timed("aab"), timed("bc"), []])))
    assert [found["soloq_task_wait_seconds_sum", "q", type] for type in "abc"] == [2, 2, 1]


@pytest.mark.parametrize("processes", [1, 3])
def test_endless_types_make_a_bounded_number_of_series_and_none_is_uncounted(processes):
    snapshot = merge(timed(f"{process}:{n}" for n in range(2000)) for process in range(processes))
    assert len(snapshot) <= 502
    assert sum(sum(numbers[:-1]) for *_, numbers in snapshot) == 2 * 2000 * processes


def test_a_worker_need_not_import_prometheus():
    program = (
        "import sys, soloq.metrics; soloq.metrics.Timings(); sys.exit('prometheus_client' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_command_serves_the_queues_figures_until_term(app, url):
    app.client.enqueue(Task("t"))
    command = [sys.executable, "-m", "soloq", "metrics", "--url", url, "--port"]
    with subprocess.Popen([*command, "0"], stdout=subprocess.PIPE, text=True) as exporter:
        try:
            address = re.search(r"http://127.0.0.1:(\d+)/metrics", exporter.stdout.readline())
            with urlopen(address[0]) as page:
                assert samples(page.read())["asynq_queue_size", "default"] == 1
            second = subprocess.run([*command, address[1]], capture_output=True, text=True, timeout=30)
            assert second.returncode == 1 and "another --host or --port" in second.stderr
        finally:
            exporter.terminate()
    assert exporter.returncode == 0
