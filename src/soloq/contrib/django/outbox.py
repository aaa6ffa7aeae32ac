"""The outbox table in a Django project's databases."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from django.apps import apps
from django.db import connections, router

from soloq.app.app import App
from soloq.client.client import Client
from soloq.features.outbox.outbox import Outbox
from soloq.features.outbox.table import DIALECTS, TABLE_NAME, Table, TableCheck

APP_NAME = "soloq.contrib.django"

_outboxes: WeakKeyDictionary[App, Outbox] = WeakKeyDictionary()
_aliases: WeakKeyDictionary[Client, str] = WeakKeyDictionary()
_checks: dict[tuple[str, str], TableCheck] = defaultdict(TableCheck)


def add_to(app: App) -> None:
    client = app.client
    # An app that the settings do not describe is known by the address of its Redis.
    _outboxes[app] = Outbox(app, lambda: _aliases.get(client) or client.store.link.name, _databases)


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
    if connections[alias].vendor not in DIALECTS:
        return f"The outbox works on {', '.join(DIALECTS)}, and database {alias!r} is none of them."
    if not router.allow_migrate_model(alias, apps.get_model("soloq", "OutboxRow")):
        return f"Let DATABASE_ROUTERS allow the app 'soloq' to migrate on database {alias!r}."
    return None


def migration_remedy(alias: str) -> str:
    return f"Run `manage.py migrate soloq --database {alias}` to create the table {TABLE_NAME}."


class DjangoTable(Table):
    """On the calling thread's connection."""

    def __init__(self, alias: str) -> None:
        self.connection = connections[alias]
        self.name = self.connection.ops.quote_name(TABLE_NAME)
        # The test runner points an alias at another database.
        self.check = _checks[alias, str(self.connection.settings_dict["NAME"])]

    @property
    def in_transaction(self) -> bool:
        return not self.connection.get_autocommit()

    def exists(self) -> bool:
        if self.check.should_ask():
            self.check.answer(TABLE_NAME in self.connection.introspection.table_names())
        return self.check.exists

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
        if getattr(self.connection, "pool", None):
            # Tasks need the pool's connections more than an idle relay does.
            self.connection.close()
        return rows

    def is_replica(self) -> bool:
        is_postgres: bool = self.connection.vendor == "postgresql"
        return is_postgres and bool(self.execute("SELECT pg_is_in_recovery()")[0][0])


class _Database:
    def __init__(self, alias: str) -> None:
        self.name = alias

    @contextmanager
    def open(self) -> Iterator[Table | None]:
        was_open = connections[self.name].connection is not None
        table = DjangoTable(self.name) if was_open else _RelayTable(self.name)
        try:
            usable = table.exists() and not (isinstance(table, _RelayTable) and table.is_replica())
            yield table if usable else None
        finally:
            if not was_open:
                table.connection.close()


def _databases() -> list[_Database]:
    return [
        _Database(alias)
        for alias, settings in connections.settings.items()
        if not settings["TEST"]["MIRROR"] and not obstacle(alias)
    ]
