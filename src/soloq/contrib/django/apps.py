from django.apps import AppConfig


class SoloqConfig(AppConfig):
    name = "soloq.contrib.django"
    label = "soloq"
