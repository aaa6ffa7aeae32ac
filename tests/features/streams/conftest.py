import pytest

from soloq.testing.queue import IsolatedQueue


@pytest.fixture
def kit(app):
    """The test kit on the test's audited server."""
    return IsolatedQueue(app, None)
