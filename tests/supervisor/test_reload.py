"""`soloq worker --reload`, on a project in a temporary folder."""

import os

import pytest

from soloq import Task
from tests.supervisor.command import WorkerCommand
from tests.support.servers import wait_for

SOURCE = """
from soloq import App
app = App()
@app.handler("version")
def version(task):
    return %s
"""


@pytest.mark.long
def test_each_change_is_served_and_broken_code_is_outlasted(url, client, tmp_path):
    (project := tmp_path / "project").mkdir()

    def save(code):
        (project / "shop.py").write_text(SOURCE % code)
        # As if all were saved within one second, when Python cannot tell that a .pyc is stale.
        os.utime(project / "shop.py", (1e9, 1e9))

    def serves(expected, starts):
        wait_for(lambda: len(command.records("worker serves")) >= starts, "a new process", 30)
        wait_for(lambda: client.enqueue(Task("version"), retention=60).result(20) == expected, "new code", 30)

    def waits(times):
        wait_for(lambda: len(command.records("when a file changes")) >= times, "the failure's record", 30)
        assert "SyntaxError" in command.records("when a file changes")[-1]["message"]

    save("(")
    env = {"SOLOQ_URL": url, "PYTHONPATH": f"{project}:{os.environ.get('PYTHONPATH', '')}"}
    env |= {"PYTHONDONTWRITEBYTECODE": ""}
    command = WorkerCommand(tmp_path / "log", "shop", "--reload-dir", project, env=env)
    try:
        waits(1)
        save("1")
        serves(b"1", starts=1)
        save("2")
        serves(b"2", starts=2)
        save("(")
        waits(2)
        assert not command.children()
        assert command.stop() == 0
    finally:
        command.kill()
        print(command.log.read_text())
