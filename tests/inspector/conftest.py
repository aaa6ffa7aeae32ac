import pytest

from soloq.inspector import Inspector
from tests.interop.go import go, go_program, start_go  # noqa: F401


@pytest.fixture
def inspector(client):
    return Inspector.on(client)
