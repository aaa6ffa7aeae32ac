from tests.cli.conftest import inspector, soloq  # noqa: F401
from tests.web.conftest import visitor  # noqa: F401
