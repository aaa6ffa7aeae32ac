"""Today's code gives a call the key that 0.1.0 stored for it."""

import json
from pathlib import Path

from tests.upgrade import calls


def test_keys_and_schedules_have_the_names_that_the_release_gave_them():
    assert calls.names() == json.loads(Path(__file__).with_name("calls-1.json").read_text())
