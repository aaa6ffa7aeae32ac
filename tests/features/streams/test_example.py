"""examples/chat.py, as a browser uses it."""

import json
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import httpx

from tests.web.visitor import served


def load_example():
    spec = spec_from_file_location("chat", Path(__file__).parents[3] / "examples/chat.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def parse(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, fields[name] = (part.strip() for part in line.partition(":"))
        else:
            yield fields["id"], fields["event"], json.loads(fields["data"])


def test_a_reply_streams_resumes_after_a_reconnect_and_can_be_interrupted(url, monkeypatch):
    monkeypatch.setenv("SOLOQ_URL", url)
    chat = load_example()
    chat.SECONDS_A_TOKEN = 0.001

    @contextmanager
    def connected(last_id=""):
        with browser.stream("GET", f"/chats/{run}/events", headers={"Last-Event-ID": last_id}) as response:
            yield parse(response.iter_lines())

    with served(chat.api) as base, httpx.Client(base_url=base, timeout=30, trust_env=False) as browser:
        run = browser.post("/users/7/messages", json={"text": "Hi"}).json()
        with connected() as events:
            seen = [next(events) for _ in range(4)]
        with connected(seen[-1][0]) as events:
            while seen[-1][2] != {"over": "reply"}:
                seen.append(next(events))
            reply = "".join(value for _, _, value in seen[1:-1])
            assert reply == f"You said 'Hi'. {'Let me think about that some more. ' * 6}The end. "

            chat.SECONDS_A_TOKEN = 60
            assert browser.post("/users/7/messages", json={"text": "More"}).json() == run
            browser.post(f"/chats/{run}/stop", json={"name": next(events)[2]["stop"]}).raise_for_status()
            assert next(events)[2] == {"over": "stop"}
            chat.chat.handle(run).cancel()
            assert next(events)[1:] == ("end", "cancelled")
        for unusable in "1-1", "junk":
            with connected(unusable) as events:
                assert next(events) == ("", "reset", None)
    chat.app.client.close()
