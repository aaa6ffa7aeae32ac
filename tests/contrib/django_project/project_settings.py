"""The example site, with two PostgreSQL databases and a SQLite one."""

import os

from mysite.settings import *  # noqa: F403

_postgres = {"ENGINE": "django.db.backends.postgresql", "HOST": os.environ["PGHOST"], "USER": "test"}
DATABASES = {
    "default": _postgres | {"NAME": os.environ["PGDATABASE"], "CONN_MAX_AGE": 600},
    "pooled": _postgres
    | {"NAME": os.environ["POOLED"], "OPTIONS": {"pool": {"min_size": 1, "max_size": 4, "timeout": 3}}},
    "lite": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ["LITE"],
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    },
}
ALLOWED_HOSTS = ["testserver", "127.0.0.1"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
