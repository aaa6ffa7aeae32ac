import os
from pathlib import Path

INSTALLED_APPS = ["soloq.contrib.django", "notes"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": Path(__file__).parents[1] / "notes.db"}
}
TASKS = {
    "default": {
        "BACKEND": "soloq.contrib.django.Backend",
        "QUEUES": ["default", "search"],
        "OPTIONS": {"url": os.environ.get("SOLOQ_URL", "local")},
    }
}
