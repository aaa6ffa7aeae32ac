"""Find how to run a Django task from its definition, when its type first arrives."""

from __future__ import annotations

import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from soloq.app.app import App
from soloq.app.routes import Route, Routes
from soloq.contrib.django.calls import TYPE_PREFIX, find_task
from soloq.contrib.django.connections import close_all
from soloq.contrib.django.running import Runner


class DjangoRoutes(Routes):
    """Django has no registry of tasks, and a task's module may not be imported yet."""

    def __init__(self, app: App, runner: Runner) -> None:
        self.__dict__.update(vars(app.routes))
        self._app = app
        self._runner = runner
        self.with_limits: set[str] = set()
        """The types that have declared a limit. A worker looks for these as it starts."""

    def patterns(self) -> list[str]:
        for type in self.with_limits - self._routes.keys():
            self.find(type)
        return super().patterns()

    def find(self, type: str) -> Route | None:
        if type.startswith(TYPE_PREFIX) and type not in self._routes:
            # A module may run a query as it is imported, which Django forbids on the event loop.
            with ThreadPoolExecutor(1) as thread:
                task = thread.submit(_import_task, type).result()
            if task is not None:
                run = self._runner.arun if inspect.iscoroutinefunction(task.func) else self._runner.run
                self._app.handler(type, **getattr(task, "worker_options", {}))(run)
        return super().find(type)


def _import_task(type: str) -> Any:
    """None if it cannot be imported. The handler for all Django tasks then reports why."""
    task = None
    with suppress(Exception, SystemExit):
        task = find_task(type)
    close_all()
    return task
