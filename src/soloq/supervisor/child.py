"""A worker process: `python -m` of this module, with its two pipes, its worker id and its target."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import io
import os
import sys
import traceback
from contextlib import ExitStack
from types import FrameType
from urllib.parse import parse_qs, quote, urlencode

import msgspec

from soloq.errors import SoloqError, StoreError, StoreUnavailableError, UsageError
from soloq.store.local.server import Local
from soloq.store.store import Store
from soloq.supervisor import logs, protocol
from soloq.supervisor.child_monitor import ChildMonitor
from soloq.supervisor.protocol import Config, Report
from soloq.supervisor.target import load_app
from soloq.worker.execution.attempt import valid_text
from soloq.worker.execution.tracebacks import is_own_frame
from soloq.worker.signals import handling_signals
from soloq.worker.worker import Worker

_PLUMBING = (*asyncio.__path__, *importlib.__path__, contextlib.__file__)


def in_place_of(store: Store, url: str) -> str:
    """Apply --url to the app. Its other settings stay, unless the URL has them as parameters."""
    settings = {"prefix": store.session.prefix, "min_replicas": store.link.min_replicas}
    given = parse_qs(url.partition("?")[2])
    kept = urlencode({k: v for k, v in settings.items() if v and k not in given}, quote_via=quote)
    return f"{url}{'&' if given else '?'}{kept}" if kept else url


def _load(config: Config, worker_id: str, cleanup: ExitStack) -> Worker:
    sys.path[:] = config.path
    if config.url is not None:
        os.environ["SOLOQ_URL"] = config.url
    with logs.around_import(config.log_level, config.log_format):
        app = load_app(config.target)
    if config.url is not None:
        cleanup.enter_context(app.client.store.redirected(in_place_of(app.client.store, config.url)))
    worker = Worker(
        app,
        config.concurrency,
        config.queues or dict.fromkeys(app.queues(), 1),
        strict=config.strict,
        shutdown_timeout=config.shutdown_timeout,
        lease=config.lease,
        burst=config.burst,
        max_tasks=config.max_tasks,
        max_memory=config.max_memory,
        id=worker_id,
        loop=config.loop,
        main_thread=config.main_thread,
    )
    worker.config.control_id, worker.config.supervisor_pid = config.control_id, os.getppid()
    return worker


def _serve(worker: Worker, monitor: ChildMonitor, url: str | None) -> Report:
    store = worker.app.client.store
    monitor.attach(worker)
    worker.config.on_order = lambda order: monitor.send(protocol.Ordered(order))
    monitor.send(
        protocol.Loaded(url or store.url(), store.session.prefix, store.link.timeout, worker.config.weights)
    )
    try:
        with handling_signals(stop=monitor.stop, quiet=worker.quiet):
            worker.serve_on_new_loop(on_started=lambda: monitor.send(protocol.Serving()))
    except StoreUnavailableError as error:
        # Waiting does not fix a local store, which starts its own server.
        return protocol.Failed(
            "store" if isinstance(store.link.topology, Local) else "unreachable", str(error)
        )
    return protocol.Done(for_good=worker.config.burst and monitor.stop_at is None and not worker.spent)


def _is_users_frame(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    # Frozen and compiled modules, such as the import system and uvloop, have no absolute path.
    return os.path.isabs(file) and not is_own_frame(frame) and not file.startswith(_PLUMBING)


def _failure(error: BaseException) -> protocol.Failed:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    first = next((place for place, frame in enumerate(frames) if _is_users_frame(frame)), None)
    if first is None and isinstance(error, SoloqError):
        kind = (
            "usage" if isinstance(error, UsageError) else "store" if isinstance(error, StoreError) else "app"
        )
        return protocol.Failed(kind, valid_text(str(error)))  # type: ignore[arg-type]
    trace = error.__traceback__
    for _ in frames if first is None and isinstance(error, SyntaxError) else range(first or 0):
        trace = trace and trace.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace))
    return protocol.Failed("app", valid_text(f"the worker process failed:\n{text.rstrip()}"))


def main() -> int:
    order_fd, report_fd = map(int, sys.argv[1:3])
    worker_id = sys.argv[3]
    for fd in order_fd, report_fd:
        os.set_inheritable(fd, False)
    orders = io.FileIO(order_fd)
    config = msgspec.json.decode(orders.readline(), type=Config)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # What a handler prints must not wait in a buffer for its process to be killed.
        sys.stdout.reconfigure(line_buffering=True)
    monitor = ChildMonitor(orders, report_fd, config)
    monitor.start()
    try:
        with ExitStack() as cleanup:
            outcome = _serve(_load(config, worker_id, cleanup), monitor, config.url)
    except BaseException as error:
        outcome = _failure(error)
    monitor.report(last=True)
    monitor.send(outcome)
    return isinstance(outcome, protocol.Failed)


if __name__ == "__main__":
    sys.exit(main())
