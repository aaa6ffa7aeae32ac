"""A Django project on MySQL whose router sends writes to a primary and reads to a replica."""

import sys
from unittest.mock import patch

import django
import pymysql
from django.conf import settings
from django.core.management import call_command
from django.db import transaction

from soloq import Task, Worker
from soloq.contrib.django import enqueue_on_commit, get_app
from soloq.features.outbox.declaration import Outbox


class Router:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "primary"

    def allow_migrate(self, db, app_label, model_name=None, **hints):
        return True


def main(step, name, user, primary, replica):
    pymysql.install_as_MySQLdb()
    database = {"ENGINE": "django.db.backends.mysql", "NAME": name, "USER": user}
    settings.configure(
        INSTALLED_APPS=["soloq.contrib.django"],
        DATABASES={
            "default": {},
            "replica": database | {"HOST": replica},
            "primary": database | {"HOST": primary},
        },
        DATABASE_ROUTERS=[Router()],
    )
    django.setup()
    from soloq.contrib.django.models import OutboxRow

    app = get_app()
    if step == "relay":
        Worker(app, queues=["default"], burst=True).run()
        assert [(info.queue, info.size) for info in app.inspector.stats() if info.size] == [
            ("Ab", 1),
            ("aB", 1),
        ]
        return
    call_command("migrate", database="primary", verbosity=0)
    with patch.object(Outbox, "send_committed", lambda *_: {}), transaction.atomic("primary"):
        for queue in "Ab", "aB":
            enqueue_on_commit.using("primary")(app.client, Task("raw"), queue=queue)
    if user == "root":
        # As in stored format 1. Only the server can tell that such a row is a copy.
        OutboxRow.objects.using("primary").filter(id=1).update(destination="default:asynq")


if __name__ == "__main__":
    main(*sys.argv[1:])
