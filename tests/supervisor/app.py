"""Handlers that misbehave. Each notes what it does in the folder SOLOQ_TEST_FOLDER."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import soloq

FOLDER = Path(os.environ["SOLOQ_TEST_FOLDER"])


def note(*words):
    with open(FOLDER / "notes", "a") as file:
        file.write(" ".join(map(str, (os.getpid(), *words))) + "\n")


def lifespan(app):
    if (FOLDER / "broken").exists():
        raise RuntimeError("the database is away")
    yield
    note("closed")


app = soloq.App(lifespan=lifespan, retry_delay=3600)


def released():
    return (FOLDER / "release").exists()


@app.middleware
def noting(task):
    note("start", task.type)
    yield
    note("end", task.type)


@app.on_archive
def archived(task, error):
    note("archived", task.type, type(error).__name__)


@app.on_error
def failed(task, error):
    if task.payload == b"hang the hook":
        deaf(task)


@app.handler("quick")
def quick(task):
    logging.getLogger("mine").info("got %s", task.payload.decode(), extra={"size": len(task.payload)})


@app.handler("limited", limit=soloq.Limit(os.environ.get("SOLOQ_TEST_LIMIT", "one"), concurrent=1))
def limited(task):
    pass


@app.handler("leak")
def leak(task):
    app.leaked = b"x" * 200_000_000


@app.handler("fail")
def fail(task):
    raise ValueError(task.payload.decode())


@app.handler("deaf*")
def deaf(task):
    while not released():
        time.sleep(0.01)


@app.handler("polite")
async def polite(task):
    while not released():
        await asyncio.sleep(0.01)


@app.handler("until stopping")
def until_stopping(task):
    while not soloq.current().stopping:
        time.sleep(0.01)


@app.handler("block the loop")
async def block_the_loop(task):
    deaf(task)


@app.handler("wait for a thread")
async def wait_for_a_thread(task):
    await asyncio.to_thread(deaf, task)


@app.handler("swallow cancels")
async def swallow_cancels(task):
    while not released():
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(1)


@app.handler("hold the lock")
def hold_the_lock(task):
    # Calls through PyDLL keep the interpreter lock. This one lasts until the pipe is opened for writing.
    ctypes.PyDLL(None).open(bytes(FOLDER / "pipe"), os.O_RDONLY)


@app.handler("leave behind")
async def leave_behind(task):
    """The function that it names runs on the event loop, outside any task, at the signal USR1."""
    loop, culprit = asyncio.get_running_loop(), globals()[task.payload.decode()]
    loop.add_signal_handler(signal.SIGUSR1, culprit, task)


@app.task(name="double", unique=True)
def double(number: int) -> int:
    return 2 * number


@app.workflow(name="workflow")
async def workflow() -> int:
    return await double.run(21)


@app.workflow(name="failing workflow")
async def failing_workflow() -> None:
    raise ValueError("on purpose")


@app.handler("die")
def die(task):
    os.kill(os.getpid(), signal.SIGKILL)


@app.handler("leave a subprocess")
def leave_a_subprocess(task):
    note("subprocess", subprocess.Popen(["sleep", "600"]).pid)
    hold_the_lock(task)


@app.handler("pool")
def pool(task):
    method = task.payload.decode()
    with multiprocessing.get_context(method).Pool(1) as workers:
        total = sum(workers.map(abs, [-1, -2]))
        # Leaving the block then has to end a busy process, with TERM.
        workers.apply_async(time.sleep, [600])
    echoed = subprocess.run([sys.executable, "-S", "-c", "print(4)"], capture_output=True, check=True).stdout
    note("sum", method, total + int(echoed))


@app.handler("end at once")
def end_at_once(task):
    for _ in range(10):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        process.start()
        process.terminate()
        process.join()
        note("ended by", process.exitcode)
