import pytest

from soloq.inspector.inspector import Inspector


@pytest.fixture
def inspector(client):
    return Inspector.on(client)
