"""The apps that a Django project's settings describe."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from soloq.app.app import App
from soloq.contrib.django import connections, outbox
from soloq.errors import UsageError
from soloq.model import validation

HAS_DJANGO_TASKS: bool = django.VERSION >= (6,)
DEFAULT_ALIAS = "default"

# Django makes a backend for each thread, and they all share one app.
_apps: list[tuple[str, Mapping[str, Any], App]] = []
_adopted: WeakSet[App] = WeakSet()
making_app = threading.RLock()


class BackendWithApp:
    """What this module knows of soloq's backend for django.tasks, which Django 5 cannot import."""

    app: App


def get_app(alias: str = DEFAULT_ALIAS) -> App:
    """The project's app: for task functions, schedules, hooks and the test kit.

    Args:
        alias: An entry of TASKS that uses soloq's backend. The default one also reads the setting SOLOQ,
            and needs no entry.
    """
    if (backend := backend_of(alias)) is not None:
        return backend.app  # type: ignore[no-any-return]
    if alias != DEFAULT_ALIAS:
        raise ImproperlyConfigured(
            f"set TASKS[{alias!r}]['BACKEND'] to 'soloq.contrib.django.Backend', which needs Django 6"
        )
    return app_for(alias, {})


def backend_of(alias: str) -> Any:
    """The backend of this entry of TASKS, if it is soloq's."""
    if not HAS_DJANGO_TASKS:
        return None
    from django.tasks import task_backends

    backend = task_backends[alias] if alias in task_backends.settings else None
    return backend if isinstance(backend, BackendWithApp) else None


def options_for(alias: str, own: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of an app. `own` are those of its entry in TASKS."""
    shared = getattr(settings, "SOLOQ", {}) if alias == DEFAULT_ALIAS else {}
    if not isinstance(shared, Mapping):
        raise ImproperlyConfigured('the setting SOLOQ must be a dict, such as {"url": "redis://..."}')
    return {"tz": settings.TIME_ZONE or "UTC", **shared, **own}


def app_for(alias: str, own: Mapping[str, Any]) -> App:
    options = options_for(alias, own)
    with making_app:
        for known in _apps:
            if known[:2] == (alias, options):
                return known[2]
        try:
            parameters = inspect.signature(App).parameters
            for option in options.keys() - parameters:
                raise UsageError(f"unknown option {option!r}. {validation.spelling_hint(option, parameters)}")
            app = App(**options)
        except UsageError as error:
            place = f"TASKS[{alias!r}]['OPTIONS']" if own else "the setting SOLOQ"
            raise ImproperlyConfigured(f"{place}: {error}") from error
        adopt(app)
        outbox.name_after(app, alias)
        _apps.append((alias, options, app))
        return app


def adopt(app: App) -> None:
    """Give an app's workers the clean-up of connections and the outbox's relay."""
    with making_app:
        if app not in _adopted:
            _adopted.add(app)
            connections.manage_for(app)
            outbox.add_to(app)
