import os

import pytest

from soloq import Task
from tests.supervisor.command import WorkerCommand
from tests.support.servers import wait_for


class Scene:
    """Starts `soloq worker` on tests.supervisor.app, and reads the handlers' notes."""

    def __init__(self, folder, url, client):
        self.folder, self.client = folder, client
        self.env = {"SOLOQ_URL": url, "SOLOQ_TEST_FOLDER": str(folder)}
        self.commands = []
        (folder / "notes").touch()
        os.mkfifo(folder / "pipe")

    def start(self, *options, **env):
        log = self.folder / f"{len(self.commands)}.log"
        self.commands.append(WorkerCommand(log, "tests.supervisor.app:app", *options, env=self.env | env))
        return self.commands[-1]

    def enqueue(self, type, payload="", **options):
        return self.client.enqueue(Task(type, payload.encode()), **{"retention": 3600} | options)

    def running(self, type, **options):
        handle = self.enqueue(type, **options)
        self.noted(f"start {type}")
        return handle

    def notes(self):
        return [line.split(" ", 1) for line in (self.folder / "notes").read_text().splitlines()]

    def pids(self, note):
        return [int(pid) for pid, text in self.notes() if text == note]

    def noted(self, note, times=1):
        """Wait for a note, and return the processes that made it."""
        wait_for(lambda: len(self.pids(note)) >= times, f"{times} of the note {note!r}")
        return self.pids(note)

    def reaches(self, handle, state):
        return wait_for(lambda: (info := handle.info()).state == state and info, f"the task to be {state}")

    def release(self):
        (self.folder / "release").touch()

    def release_the_lock(self):
        (self.folder / "pipe").write_bytes(b"")


@pytest.fixture
def scene(url, client, tmp_path):
    scene = Scene(tmp_path, url, client)
    yield scene
    for command in scene.commands:
        command.kill()
        print(command.log.read_text())
