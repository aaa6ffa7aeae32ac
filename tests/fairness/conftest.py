from tests.cli.conftest import inspector, soloq  # noqa: F401
