import asyncio
import os
import pty
import select
import subprocess
import sys
import time

from click.testing import CliRunner

from soloq import Task, Unique
from soloq.cli import main
from soloq.dash import Dash
from soloq.inspector.inspector import Inspector
from tests.support.proxy import Proxy
from tests.support.servers import wait_for


class Terminal:
    def __init__(self, pilot):
        self.press = pilot.press
        self._app = pilot.app

    @property
    def text(self):
        return "\n".join(line.text for line in self._app.screen._compositor.render_strips()).replace(
            "\xa0", " "
        )

    async def shows(self, text, present=True):
        deadline = time.monotonic() + 30
        while (text in self.text) != present:
            assert time.monotonic() < deadline, f"waited on {text!r} in:\n{self.text}"
            await asyncio.sleep(0.02)


def watch(inspector, scene):
    async def run():
        async with Dash(inspector, refresh=0.2).run_test(size=(120, 30)) as pilot:
            await scene(Terminal(pilot))

    asyncio.run(run())


def test_queues_appear_live_and_the_cursor_stays_with_its_queue(app):
    async def scene(terminal):
        await terminal.shows("No queues yet")
        app.client.enqueue_many([Task("job", queue=queue) for queue in ("mail", "video", "video")])
        await terminal.shows("2 queues")
        await terminal.press("j")
        app.inspector.pause("audio")
        await terminal.shows("audio paused")
        await terminal.press("enter")
        await terminal.shows("Pending 2")

    watch(app.inspector, scene)


def test_a_task_is_reached_by_state_and_its_text_stays_text(app, hand):
    markup = "[bold red]x[/] [/oops]"
    app.client.enqueue(Task(markup, b"\x1b]0;title\x07[link=a]", headers={"h": markup}), task_id=markup[9:])
    hand.settle(*hand.claim(), "archive", error=f"\x1b[2J{markup}", traceback="Traceback: here")

    async def scene(terminal):
        await terminal.shows("default")
        await terminal.press("enter")
        await terminal.shows("1 to 1 of 1")
        await terminal.press("right", "right", "right")
        await terminal.shows("No pending tasks")
        await terminal.press("left", "left", "left")
        await terminal.shows(f"\\x1b[2J{markup}")
        await terminal.press("enter")
        await terminal.shows("Traceback: here")
        assert f"{markup}  archived" in terminal.text and "1b 5d 30" in terminal.text
        assert "\x1b" not in terminal.text
        app.inspector.delete_task("default", markup[9:])
        await terminal.shows("This task has ended")
        await terminal.press("escape")
        await terminal.shows("No archived tasks")

    watch(app.inspector, scene)


def test_tasks_are_paged_filtered_and_grouped(app):
    app.client.enqueue_many([*[Task("hay")] * 60, Task("pin"), Task("member", group="team")])

    async def scene(terminal):
        await terminal.shows("default")
        await terminal.press("enter")
        await terminal.shows("1 to 50 of 61")
        await terminal.press("n")
        await terminal.shows("51 to 61 of 61")
        await terminal.press("slash", "p", "*", "enter")
        await terminal.shows("1 task of type “p*”")
        await terminal.press("slash", "backspace", "enter", "l", "l", "l")
        await terminal.shows("team")
        await terminal.press("enter")
        await terminal.shows("member")

    watch(app.inspector, scene)


def test_tasks_are_searched_and_grouped_by_error(app, hand):
    app.client.enqueue_many([Task("job", b"order %d" % n) for n in range(3)])
    for attempt, error in zip(hand.claim(3), ["card 1 declined", "card 2 declined", "no route"], strict=True):
        hand.settle(attempt, "archive", error=error)

    async def scene(terminal):
        await terminal.shows("default")
        await terminal.press("enter")
        await terminal.shows("1 to 3 of 3")
        await terminal.press("e")
        await terminal.shows("card * declined")
        await terminal.press("s", *"card", "space", "enter")
        await terminal.shows("2 tasks containing “card”")
        await terminal.press("enter")
        await terminal.shows("card 2 declined")
        assert "no route" not in terminal.text
        await terminal.press("c")
        await terminal.shows("no route")

    watch(app.inspector, scene)


def test_a_key_is_found_by_its_text_and_leads_to_its_holder(app):
    app.client.enqueue(Task("charge", b"the payload", unique=Unique(key="order 77")))

    async def scene(terminal):
        await terminal.shows("default")
        await terminal.press("slash", "7", "7", "enter")
        await terminal.shows("1 task and 1 uniqueness key")
        await terminal.press("enter")
        await terminal.shows("the payload")

    watch(app.inspector, scene)


def test_a_banner_stands_while_redis_is_away(server, client):
    client.enqueue(Task("job"), queue="mail")

    async def scene(terminal):
        await terminal.shows("mail")
        with proxy.held():
            await terminal.shows("Redis is not answering")
            assert "mail" in terminal.text
        await terminal.shows("Redis is not answering", present=False)

    with Proxy(server.port) as proxy:
        watch(Inspector(proxy.url, redis_timeout=0.5), scene)


def test_the_command_draws_in_a_terminal_and_quits(url, client):
    client.enqueue(Task("job"), queue="mail")
    ours, theirs = pty.openpty()
    command, drawn = [sys.executable, "-m", "soloq", "dash", "--url", url], bytearray()

    def read():
        while select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 65536))
        return drawn

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            wait_for(lambda: b"mail" in read(), "the queue to be drawn")
            os.write(ours, b"q")
            wait_for(lambda: read() and process.poll() is not None, "the command to end")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert process.returncode == 0


def test_without_a_terminal_it_points_to_stats(url):
    result = CliRunner().invoke(main, ["dash", "--url", url])
    assert result.exit_code == 2 and "soloq stats" in result.output
