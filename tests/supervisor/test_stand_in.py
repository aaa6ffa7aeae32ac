"""A worker stays listed, and can be stopped, while its supervisor has no process that serves."""

import os
import signal

from soloq.inspector.inspector import Inspector
from tests.support.servers import wait_for


def test_a_worker_whose_processes_cannot_start_is_listed_and_stopped(scene, client):
    command, inspector = scene.start(), Inspector.on(client)
    # A process is listed before it has started, and a supervisor gives up if its first one dies by then.
    command.serving()
    (first,) = wait_for(inspector.servers, "the first process")

    def restarting():
        return [server for server in inspector.servers() if server.status == "restarting"]

    os.kill(first.pid, signal.SIGKILL)
    (second,) = wait_for(
        lambda: [s for s in inspector.servers() if s.status == "active" and s.id != first.id], "the next"
    )
    wait_for(lambda: not restarting(), "the stand-in to leave")

    (scene.folder / "broken").touch()
    os.kill(second.pid, signal.SIGKILL)
    (stand_in,) = wait_for(restarting, "the stand-in")
    assert (stand_in.pid, stand_in.concurrency, stand_in.control_id) == (command.pid, 0, first.control_id)
    inspector.stop_server(stand_in.id)
    assert command.wait() == 0 and not restarting()
