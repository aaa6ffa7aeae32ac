import json

import pytest
from click.testing import CliRunner

from soloq.cli import main
from soloq.inspector.inspector import Inspector


class Soloq:
    """`soloq("task list -s pending", more, arguments)` runs the command, and checks its exit code."""

    def __init__(self, url):
        self.url = url

    def __call__(self, words, *more, exits=0, input=None):
        result = CliRunner().invoke(
            main, [*words.split(), *more], input=input, env={"SOLOQ_URL": self.url}, catch_exceptions=False
        )
        assert result.exit_code == exits, result.output
        return result

    def json(self, words, *more, **options):
        return json.loads(self(words, *more, "--json", **options).stdout)


@pytest.fixture
def soloq(url):
    return Soloq(url)


@pytest.fixture
def inspector(client):
    return Inspector.on(client)
