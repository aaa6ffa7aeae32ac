"""What INSTALLED_APPS finds: the app's set-up and its system checks."""

from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from soloq.app import scopes
from soloq.contrib.django.outbox import APP_NAME, obstacle
from soloq.contrib.django.project import adopt, get_app


class SoloqConfig(AppConfig):
    name = "soloq.contrib.django"
    label = "soloq"
    verbose_name = "soloq"

    def ready(self) -> None:
        checks.register(_check_settings)
        # An App that the project makes for itself needs the same care as `get_app()`.
        scopes.for_every_app(adopt)


def _check_settings(**_: object) -> list[Any]:
    try:
        get_app()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="soloq.E001")]
    if APP_NAME in getattr(settings, "TENANT_APPS", ()):
        hint = f"List {APP_NAME!r} in SHARED_APPS only, and drop soloq_outbox from each tenant's schema."
        return [checks.Error("Workers do not read an outbox in a tenant's schema.", hint, id="soloq.E003")]
    return [
        checks.Error(
            f"Workers write to the SQLite database {alias!r}, so your own transactions could fail with "
            '"database is locked".',
            hint=f'Add "OPTIONS": {{"transaction_mode": "IMMEDIATE"}} to DATABASES[{alias!r}].',
            id="soloq.E002",
        )
        for alias in connections
        if _fails_beside_a_writer(connections[alias]) and not obstacle(alias)
    ]


def _fails_beside_a_writer(connection: Any) -> bool:
    """In SQLite's default mode, a transaction that has read cannot wait for another writer."""
    name, options = str(connection.settings_dict["NAME"]), connection.settings_dict["OPTIONS"]
    is_file = connection.vendor == "sqlite" and name != ":memory:" and "mode=memory" not in name
    return is_file and str(options.get("transaction_mode")).upper() not in ("IMMEDIATE", "EXCLUSIVE")
