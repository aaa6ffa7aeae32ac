"""The outbox table in a Django project's databases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from django.apps import apps
from django.core.signals import setting_changed
from django.db import connections, router

from soloq.app.app import App
from soloq.client.client import Client
from soloq.contrib.deferred import add_relay
from soloq.contrib.django.internals import is_open, is_pooled
from soloq.errors import UsageError
from soloq.features.outbox.declaration import Outbox, with_suffix
from soloq.features.outbox.table import DIALECTS, TABLE_NAME, Table

APP_NAME = "soloq.contrib.django"

_outboxes: WeakKeyDictionary[App, Outbox] = WeakKeyDictionary()
_aliases: WeakKeyDictionary[Client, str] = WeakKeyDictionary()
_seen_tables: set[tuple[str, str]] = set()
"""By alias and database name, since the test runner points an alias at another database."""


def add_to(app: App) -> None:
    client = app.client
    # An app that the settings do not describe is known by the address of its Redis.
    _outboxes[app] = Outbox(client, lambda: _aliases.get(client) or client.store.link.name, _databases)
    add_relay(app, _outboxes[app])


def name_after(app: App, alias: str) -> None:
    _aliases[app.client] = alias


def outbox_for(client: Client) -> Outbox | None:
    """A client that belongs to no app uses the outbox of an app with the same URL."""
    outboxes = list(_outboxes.values())
    own = next((each for each in outboxes if each.client is client), None)
    return own or next((each for each in outboxes if each.client.store.url() == client.store.url()), None)


def obstacle(alias: str) -> str | None:
    """Why the settings allow no outbox in this database, with the remedy. It makes no query."""
    if not apps.is_installed(APP_NAME):
        return f"Add {APP_NAME!r} to INSTALLED_APPS, and run `manage.py migrate`."
    if connections[alias].vendor == "unknown":
        return f"Database {alias!r} is not set up. Name another: enqueue_on_commit.using(ALIAS)(task, ...)."
    if connections[alias].vendor not in DIALECTS:
        return f"The outbox works on {', '.join(DIALECTS)}, and database {alias!r} is none of them."
    if not (router.allow_migrate_model(alias, _model()) or _allowed_in_a_worker(alias)):
        return f"Let DATABASE_ROUTERS allow the app 'soloq' to migrate on database {alias!r}."
    return None


@cache
def _allowed_in_a_worker(alias: str) -> Any:
    """A router may answer for the request's tenant. A new thread has none, as a relay has none."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(router.allow_migrate_model, alias, _model()).result()


setting_changed.connect(lambda **_: _allowed_in_a_worker.cache_clear(), weak=False)


def _model() -> Any:
    return apps.get_model("soloq", "OutboxRow")


class DjangoTable(Table):
    """On the calling thread's connection.

    Any alias may be a replica of another, and a server need not tell. So a row's destination ends with the
    alias that it was written through, and only that alias's relay touches it.
    """

    def __init__(self, alias: str, *, is_primary: bool = True) -> None:
        self.connection = connections[alias]
        super().__init__(
            self.connection.ops.quote_name(TABLE_NAME), self.connection.vendor, is_primary=is_primary
        )
        self.suffix = f"@{alias}"

    def destinations(self, destination: str) -> list[str]:
        if self.is_read_only():
            return []
        # Rows of stored format 1 name no alias.
        return [with_suffix(destination, self.suffix), *([] if self.is_copy() else [destination])]

    @property
    def in_transaction(self) -> bool:
        return not self.connection.get_autocommit()

    def require(self) -> None:
        """Raises, with the remedy, unless the table is there."""
        alias = self.connection.alias
        remedy, place = obstacle(alias), (alias, str(self.connection.settings_dict["NAME"]))
        if remedy or not (place in _seen_tables or self.exists()):
            # Django records a migration as applied even where a router has refused it.
            remedy = remedy or (
                f"Run `manage.py migrate soloq --database {alias}` to create its table. If that applies "
                f"nothing, first run `manage.py migrate soloq zero --fake --database {alias}`."
            )
            raise UsageError(f"enqueue_on_commit has no outbox in database {alias!r}. {remedy}")
        _seen_tables.add(place)

    def exists(self) -> bool:
        if self._is_postgres:
            # A backend for tenants lists only the tenant's own tables.
            return bool(self.execute("SELECT to_regclass(%s)", [self.name])[0][0])
        return TABLE_NAME in self.connection.introspection.table_names()

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Sequence[Sequence[Any]]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall() if cursor.description else ()


class _RelayTable(DjangoTable):
    """On a connection that nothing else uses."""

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Sequence[Sequence[Any]]:
        if not self.connection.get_autocommit():
            self.connection.rollback()
            self.connection.set_autocommit(True)
        rows = super().execute(sql, params)
        if is_pooled(self.connection):
            # Tasks need the pool's connections more than an idle relay does.
            self.connection.close()
        return rows


class _Database:
    def __init__(self, alias: str) -> None:
        self.name = alias

    @contextmanager
    def open(self) -> Iterator[Table | None]:
        was_open = is_open(connections[self.name])
        is_primary = router.db_for_write(_model()) == self.name
        table = (DjangoTable if was_open else _RelayTable)(self.name, is_primary=is_primary)
        try:
            yield table if table.exists() else None
        finally:
            if not was_open:
                table.connection.close()


def _databases() -> list[_Database]:
    return [
        _Database(alias)
        for alias in connections
        if not connections[alias].settings_dict["TEST"]["MIRROR"] and not obstacle(alias)
    ]
