"""Records what 0.2.0 stores: `python -m tests.upgrade.record`, on Python 3.12 or later."""

import json
import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.servers import RedisServer
from tests.upgrade import recording, released

# It would name this machine. A journal counts its bytes, so what replaces it has the same length.
FOLDER_IN_TRACEBACK = re.compile(rb'(?<=")/[\w./-]*(?=/\w+\.py)')


def record(name, *programs):
    """The last program prints what the tests need to know of the store."""
    with tempfile.TemporaryDirectory() as store_folder, RedisServer(store_folder) as server:
        for module, *arguments in programs:
            command = [sys.executable, "-m", f"tests.upgrade.{module}"]
            command += [each.replace("URL", server.url) for each in arguments]
            printed = subprocess.check_output(command, env=environment, cwd=released.ROOT, timeout=100)
        redis = server.client()
        for key in redis.keys("*}:t:*"):
            for field, stored in redis.hgetall(key).items():
                redis.hset(key, field, FOLDER_IN_TRACEBACK.sub(lambda found: b"." * len(found[0]), stored))
        recording.save(name, redis, json.loads(printed))


with tempfile.TemporaryDirectory() as folder:
    environment, database = released.environment(Path(folder)), f"{folder}/shop.db"
    record("tasks-0.2.0", ["django_site", "fill", "URL"], ["fill", "URL"])
    record("shop-0.2.0", ["fill_shop", "URL", database])
    with closing(sqlite3.connect(database)) as connection:
        (recording.FOLDER / "shop-0.2.0.sql").write_text("\n".join(connection.iterdump()) + "\n")
