"""Enqueue a task when a SQLAlchemy session commits, through an outbox table."""

from soloq.contrib.sqlalchemy.outbox import add_outbox
from soloq.contrib.sqlalchemy.sessions import enqueue_on_commit
from soloq.features.outbox.inspection import OutboxStatus, outbox_status

__all__ = ["OutboxStatus", "add_outbox", "enqueue_on_commit", "outbox_status"]
