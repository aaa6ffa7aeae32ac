"""A Django site with only the admin. Takes Redis's URL and a database file, and prints its address."""

import runpy
import sys
from pathlib import Path

import django
from django.conf import settings

example = runpy.run_path(str(Path(__file__).parents[2] / "examples/django_site/mysite/settings.py"))
own = {
    "SOLOQ": {"url": sys.argv[1]},
    "DATABASES": {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[2]}},
    "INSTALLED_APPS": [name for name in example["INSTALLED_APPS"] if name != "notes"],
    "ROOT_URLCONF": __name__,
    "PASSWORD_HASHERS": ["django.contrib.auth.hashers.MD5PasswordHasher"],
}
settings.configure(**{name: value for name, value in example.items() if name.isupper()} | own)
django.setup()

from django.contrib import admin  # noqa: E402
from django.contrib.auth.models import Permission, User  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler  # noqa: E402
from django.core.wsgi import get_wsgi_application  # noqa: E402
from django.urls import path  # noqa: E402

urlpatterns = [path("admin/", admin.site.urls)]

call_command("migrate", verbosity=0)
for name, permission in (
    ("operator", "change_dashboard"),
    ("viewer", "view_dashboard"),
    ("clerk", "view_user"),
):
    user = User.objects.create_user(name, password="secret", is_staff=True)
    user.user_permissions.add(Permission.objects.get(codename=permission))
server = ThreadedWSGIServer(("127.0.0.1", 0), WSGIRequestHandler)
server.set_app(get_wsgi_application())
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
