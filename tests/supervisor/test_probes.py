import re
import signal
import socket
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from tests.supervisor.command import send
from tests.support.proxy import Proxy
from tests.support.servers import wait_for


def prober(worker):
    (record,) = wait_for(lambda: worker.records("/healthz"), "the port")
    port = record["message"].split()[-1]

    def get(path):
        try:
            response = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=30)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    return get


def test_an_outage_fails_readiness_but_not_liveness_at_the_start_and_later(scene, server):
    with Proxy(server.port) as proxy:
        with proxy.held():
            worker = scene.start("--http=127.0.0.1:0", SOLOQ_URL=f"{proxy.url}?timeout=0.3")
            get = prober(worker)
            wait_for(lambda: worker.records("cannot reach Redis"), "a complaint")
            assert (get("/healthz"), get("/readyz")) == (
                (200, "ok\n"),
                (503, "no worker process is serving\n"),
            )
        wait_for(lambda: get("/readyz")[0] == 200, "readiness")
        with proxy.held():
            assert get("/healthz") == (200, "ok\n")
            assert get("/readyz") == (503, "Redis does not answer, or refuses writes\n")
        wait_for(lambda: get("/readyz?full=1")[0] == 200, "readiness")
        worker.signal(signal.SIGTSTP)
        wait_for(lambda: get("/readyz") == (503, "quiet\n"), "the end of readiness")
        assert (get("/healthz")[0], get("/other")[0]) == (200, 404)
        assert worker.stop() == 0


def test_a_process_that_only_finishes_its_tasks_is_not_ready(scene):
    get = prober(scene.start("--http=127.0.0.1:0", "--max-tasks-per-process=1"))
    wait_for(lambda: get("/readyz")[0] == 200, "readiness")
    scene.running("polite")
    wait_for(lambda: get("/readyz") == (503, "no worker process is serving\n"), "the end of readiness")
    scene.release()
    wait_for(lambda: get("/readyz")[0] == 200, "its successor")


def test_metrics_are_summed_over_the_processes_and_outlast_them(scene):
    worker = scene.start("--http=0", "--processes=2", "--concurrency=1")
    get = prober(worker)

    def attempts():
        return sum(
            map(float, re.findall(r"^soloq_task_run_seconds_count\S+ (\S+)", get("/metrics")[1], re.M))
        )

    scene.enqueue("deaf")
    scene.enqueue("deaf")
    pids = scene.noted("start deaf", 2)
    assert len(set(pids)) == 2
    scene.release()
    wait_for(lambda: attempts() == 2, "both attempts to be counted")
    send(pids[:1], signal.SIGKILL)
    wait_for(lambda: worker.records("SIGKILL"), "the death to be seen")
    scene.enqueue("quick")
    wait_for(lambda: attempts() == 3, "the sum to go on")


def test_a_port_that_is_taken_is_an_error_before_any_process_starts(scene):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        worker = scene.start(f"--http=127.0.0.1:{taken.getsockname()[1]}")
        assert worker.wait() == 2
    assert "--http cannot listen" in worker.records()[-1]["message"]
