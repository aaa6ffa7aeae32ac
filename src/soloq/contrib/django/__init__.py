"""A backend for django.tasks, and enqueueing after a commit."""

from soloq.contrib.django.backend import Backend, get_app
from soloq.contrib.django.calls import with_options
from soloq.contrib.django.transactions import enqueue_on_commit

__all__ = ["Backend", "enqueue_on_commit", "get_app", "with_options"]
