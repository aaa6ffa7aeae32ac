"""Test an app's tasks against a real, private Redis, with no worker and no waiting."""

from soloq.testing.isolation import isolated
from soloq.testing.queue import Call, IsolatedQueue
from soloq.testing.stubs import Stub

__all__ = ["Call", "IsolatedQueue", "Stub", "isolated"]
