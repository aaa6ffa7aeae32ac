"""What INSTALLED_APPS finds, so that manage.py has the `soloq` command."""

from django.apps import AppConfig


class SoloqConfig(AppConfig):
    name = "soloq.contrib.django"
    label = "soloq"
