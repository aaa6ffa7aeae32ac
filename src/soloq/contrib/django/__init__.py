"""soloq in a Django project: its app, enqueueing after a commit, and a backend for django.tasks."""

from typing import TYPE_CHECKING, Any

from soloq.contrib.django.project import HAS_DJANGO_TASKS, get_app
from soloq.contrib.django.transactions import aenqueue_on_commit, enqueue_on_commit
from soloq.features.outbox.inspection import OutboxStatus, outbox_status

if TYPE_CHECKING or HAS_DJANGO_TASKS:
    from soloq.contrib.django.backend import Backend
    from soloq.contrib.django.calls import with_options

__all__ = [
    "Backend",
    "OutboxStatus",
    "aenqueue_on_commit",
    "enqueue_on_commit",
    "get_app",
    "outbox_status",
    "with_options",
]

if not TYPE_CHECKING and not HAS_DJANGO_TASKS:
    __all__ = [name for name in __all__ if name in globals()]

    def __getattr__(name: str) -> Any:
        if name in ("Backend", "with_options"):
            raise ImportError(
                f"{name} is for django.tasks, which needs Django 6. On this version, use @get_app().task"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
