"""System checks."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from soloq.contrib.django.outbox import migration_remedy, obstacle
from soloq.contrib.django.project import get_app
from soloq.features.outbox.table import TABLE_NAME


def _no_outbox(alias: str, hint: str, id: str) -> Any:
    message = f"Database {alias!r} has no outbox, so enqueue_on_commit raises an error there."
    return checks.Warning(message, hint=hint, id=id)


def check_settings(**_: object) -> list[Any]:
    try:
        get_app()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="soloq.E001")]
    return [*check_default_database(), *filter(None, map(_check_sqlite, connections))]


def _check_sqlite(alias: str) -> Any:
    """In SQLite's default mode, a transaction that has read cannot wait for another writer: it fails."""
    connection = connections[alias]
    name, options = str(connection.settings_dict["NAME"]), connection.settings_dict["OPTIONS"]
    if connection.vendor != "sqlite" or name == ":memory:" or "mode=memory" in name or obstacle(alias):
        return None
    if str(options.get("transaction_mode")).upper() in ("IMMEDIATE", "EXCLUSIVE"):
        return None
    return checks.Error(
        f"Workers write to the SQLite database {alias!r}, so your own transactions could fail with "
        '"database is locked".',
        hint=f'Add "OPTIONS": {{"transaction_mode": "IMMEDIATE"}} to DATABASES[{alias!r}].',
        id="soloq.E002",
    )


def check_default_database() -> list[Any]:
    if connections[DEFAULT_DB_ALIAS].vendor == "unknown" or not (hint := obstacle(DEFAULT_DB_ALIAS)):
        return []
    return [_no_outbox(DEFAULT_DB_ALIAS, hint, "soloq.W001")]


def check_outbox(databases: Sequence[str] | None = None, **_: object) -> list[Any]:
    # `migrate` runs this check just before it creates the table.
    if sys.argv[1:2] == ["migrate"]:
        return []
    return [
        _no_outbox(alias, migration_remedy(alias), "soloq.W002")
        for alias in databases or ()
        if not obstacle(alias) and TABLE_NAME not in connections[alias].introspection.table_names()
    ]
