"""`manage.py soloq ...`: soloq's command line, on the project's store."""

from __future__ import annotations

import argparse
import os
from typing import Any

from django.core.management.base import BaseCommand, CommandParser
from django.tasks import DEFAULT_TASK_BACKEND_ALIAS

from soloq.cli import main
from soloq.contrib.django.backend import Backend, get_backend


class Command(BaseCommand):
    help = "Run a soloq command, such as `worker`, `stats` or `web`, on the store that TASKS names."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--backend", default=DEFAULT_TASK_BACKEND_ALIAS, help="An alias in TASKS.")
        parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND ...")

    def handle(self, *args: Any, **options: Any) -> None:
        # Django has already acted on its own options, wherever they stand.
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for option in "--settings", "--pythonpath", "--backend":
            parser.add_argument(option)
        late, words = parser.parse_known_args(options["words"])
        backend = get_backend(late.backend or options["backend"])
        os.environ["SOLOQ_DJANGO_BACKEND"] = backend.alias
        os.environ["SOLOQ_URL"] = backend.app.client.store.url()
        defaults = {"worker": _worker_defaults(backend)} if words[:1] == ["worker"] else None
        main(words, prog_name="manage.py soloq", default_map=defaults)


def _worker_defaults(backend: Backend) -> dict[str, Any]:
    from soloq.contrib.django.worker import app

    # An empty QUEUES lets Django use any name.
    queues = sorted({*app.queues(), *(backend.queues or ["*"])})
    return {"target": "soloq.contrib.django.worker:app", "queues": queues}
