"""A server whose hash tags end at the last brace, as under the standard policy of Redis Enterprise."""

import asyncio
import re
import socket
import socketserver
import threading
from contextlib import suppress

import hiredis
import pytest
from sqlalchemy import MetaData, create_engine
from sqlalchemy.orm import Session

from soloq import Task, UsageError
from soloq.contrib.sqlalchemy import add_outbox, enqueue_on_commit, outbox_status
from tests.support.workers import burst

BRACED = [Task("t", task_id="a}b"), Task("t", group="{user}"), Task("get:/{id}", unique=True)]


class GreedyTags(socketserver.BaseRequestHandler):
    """Passes commands on to Redis, but for a SUNION of different tags by the vendor's pattern."""

    def handle(self):
        reader = hiredis.Reader()
        with socket.create_connection(("127.0.0.1", self.server.redis_port)) as redis, suppress(OSError):
            threading.Thread(target=self.pass_replies, args=[redis], daemon=True).start()
            while data := self.request.recv(65536):
                reader.feed(data)
                while command := reader.gets():
                    if (
                        command[0] == b"SUNION"
                        and len({re.match(rb".*\{(.*)\}", k)[1] for k in command[1:]}) > 1
                    ):
                        command = ["EVAL", "return {err='CROSSSLOT Keys do not hash to the same slot'}", 0]
                    redis.sendall(hiredis.pack_command(tuple(command)))
            redis.shutdown(socket.SHUT_RDWR)

    def pass_replies(self, redis):
        with suppress(OSError):
            while data := redis.recv(65536):
                self.request.sendall(data)


@pytest.fixture
def greedy(server, new_app):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), GreedyTags) as front:
        front.daemon_threads, front.redis_port = True, server.port
        threading.Thread(target=front.serve_forever, args=[0.01]).start()
        yield new_app(f"redis://127.0.0.1:{front.server_address[1]}")
        front.shutdown()


@pytest.mark.parametrize("task", BRACED, ids=["id", "group", "type"])
def test_a_brace_that_would_reach_a_key_is_refused_only_there(greedy, app, redis, task):
    client = greedy.client
    for enqueue in client.enqueue, lambda task: asyncio.run(client.aenqueue(task)), client.enqueue_many:
        client.store.link.topology.greedy_tags = None
        for _ in "when the server is asked", "once that is known":
            with pytest.raises(UsageError, match="hashing policy"):
                enqueue([task] if enqueue == client.enqueue_many else task)
    assert redis.keys() == []
    assert client.enqueue(Task("get:/{id}", b"{}", task_id="{a")).outcome == "created"
    assert app.client.enqueue(task).outcome == "created"


def test_a_worker_knows_from_its_start_and_the_doctor_tells(greedy, app):
    @greedy.workflow
    async def flow() -> None:
        await step.using(task_id="a}b").run()

    step = greedy.task(name="step")(lambda: None)
    run = flow.using(max_retry=0).enqueue()
    burst(greedy)
    assert "hashing policy" in run.info().last_error
    assert [any("hashing policy" in d.text for d in each.inspector.diagnose()) for each in (greedy, app)] == [
        True,
        False,
    ]


def test_the_outbox_sets_such_a_row_aside(greedy, tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    add_outbox(greedy, engine, MetaData()).create(engine)
    with Session(engine) as session, session.begin():
        for task in *BRACED, Task("t"):
            enqueue_on_commit(session, greedy.client, task)
    assert (outbox_status(greedy)[0][1:3], greedy.inspector.queue_info("default").size) == ((3, 3), 1)
    engine.dispose()
