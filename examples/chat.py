"""A chat with a mock model. Replies stream to the browser, can be interrupted, and resume after a reconnect.

pip install fastapi uvicorn
SOLOQ_URL=local python examples/chat.py

Then open http://127.0.0.1:8000. Reload the page in the middle of a reply: it goes on where it was.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, Header
from fastapi.responses import HTMLResponse, StreamingResponse

import soloq
from soloq import App, TaskFailedError, Unique, Worker, current, flow

app = App()
SECONDS_A_TOKEN = 0.1


async def mock_model(history: list[str]) -> AsyncIterator[str]:
    for word in f"You said {history[-1]!r}. {'Let me think about that some more. ' * 6}The end.".split():
        await asyncio.sleep(SECONDS_A_TOKEN)
        yield f"{word} "


@app.task(max_retry=3, retry_delay=1)
async def answer(history: list[str]) -> str:
    reply = ""
    async for token in mock_model(history):
        current().emit(token)
        reply += token
    return reply


@app.workflow(unique=Unique(by="user_id"))
async def chat(user_id: int, history: list[str]) -> None:
    """One run for each user. Between messages it holds no worker."""
    for _ in range(200):
        try:
            history.append(await flow.signal("message", type=str, timeout=86400))
        except TimeoutError:
            return
        # A stop names its reply, so that a late click cannot stop the next one.
        stop = f"stop {flow.uuid()}"
        flow.emit({"user": history[-1], "stop": stop})
        try:
            winner, reply = await flow.first(reply=answer.run(history), stop=flow.signal(stop))
        except TaskFailedError:
            winner, reply = "failure", ""
        history.append(reply if winner == "reply" else "(interrupted)")
        flow.emit({"over": winner})
    await chat.restart(user_id, history[-20:])


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    # In production, run `soloq worker chat:app` beside the web processes instead.
    async with Worker(app):
        yield


api = FastAPI(lifespan=lifespan)
server = uvicorn.Server(uvicorn.Config(api, port=int(os.environ.get("PORT", "8000"))))


@api.post("/users/{user_id}/messages")
async def send(user_id: int, text: Annotated[str, Body(embed=True)]) -> str:
    """Starts the user's run, or signals it. Returns its id."""
    return (await chat.using(signal=("message", text)).aenqueue(user_id, [])).id


@api.post("/chats/{run_id}/stop")
async def stop(run_id: str, name: Annotated[str, Body(embed=True, pattern="^stop ")]) -> None:
    with suppress(soloq.TaskNotFoundError, soloq.TaskStateError):
        await chat.handle(run_id).asignal(name)


@api.get("/chats/{run_id}/events")
async def events(run_id: str, last_event_id: Annotated[str | None, Header()] = None) -> StreamingResponse:
    """A browser that reconnects sends the last cursor that it got. A real app checks who is asking."""

    async def lines(cursor: str | None) -> AsyncIterator[str]:
        # An open response would keep Ctrl-C waiting, so it looks up once a second.
        while not server.should_exit:
            try:
                async for event in chat.handle(run_id).astream(after=cursor, timeout=1):
                    cursor = event.cursor
                    yield f"id: {cursor}\nevent: {event.kind}\ndata: {json.dumps(event.value)}\n\n"
            except soloq.ResultTimeoutError:
                continue
            except (soloq.CursorExpiredError, soloq.UsageError):
                # An empty id makes the browser reconnect from the oldest event that is left.
                yield "id:\nevent: reset\ndata: null\n\n"
            except soloq.TaskNotFoundError:
                yield "event: end\ndata: null\n\n"
            return

    return StreamingResponse(lines(last_event_id), media_type="text/event-stream")


@api.get("/", response_class=HTMLResponse)
async def page() -> str:
    return """<!doctype html><title>Chat</title><main></main>
<form><input required autofocus aria-label="Message">
<button>Send</button> <button type="button">Stop</button></form>
<script>
const [log, form] = document.querySelectorAll("main, form"), [input, , stopButton] = form.elements;
const line = (text) => log.appendChild(Object.assign(document.createElement("p"), { textContent: text }));
const headers = { "content-type": "application/json" };
const post = (path, body) => fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
let source, reply, stop;

function follow(run) {
  source?.close();
  source = new EventSource(`/chats/${(sessionStorage.run = run)}/events`);
  source.addEventListener("data", ({ data }) => {
    const value = JSON.parse(data);
    if (typeof value === "string") return reply?.append(value);
    if ("user" in value) { line(`You: ${value.user}`); reply = line(""); stop = value.stop; }
    if (value.over && value.over !== "reply") { reply?.append("(interrupted)"); reply = null; }
  });
  source.addEventListener("retry", () => reply?.replaceChildren());
  source.addEventListener("reset", () => log.replaceChildren());
  source.addEventListener("end", () => source.close());
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const run = await (await post("/users/7/messages", { text: input.value })).json();
  if (run !== sessionStorage.run) follow(run);
  form.reset();
};
stopButton.onclick = () => stop && post(`/chats/${sessionStorage.run}/stop`, { name: stop });
if (sessionStorage.run) follow(sessionStorage.run);
</script>"""


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        server.run()
