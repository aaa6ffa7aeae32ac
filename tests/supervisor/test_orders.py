"""An operator's order through Redis reaches the supervisor."""

from soloq.inspector.inspector import Inspector
from tests.cli.conftest import Soloq
from tests.support.servers import wait_for


def test_quiet_and_stop_apply_to_all_processes_and_none_is_replaced(scene, client, url):
    command, inspector, soloq = scene.start("--processes", "2"), Inspector.on(client), Soloq(url)
    wait_for(lambda: len(inspector.servers()) == 2, "both processes")
    first, second = inspector.servers()
    assert first.supervisor_pid == second.supervisor_pid == command.pid != first.pid

    soloq("server quiet", first.id, exits=2)
    soloq("server quiet -y", "nobody", exits=3)
    soloq("server quiet -y", first.id)
    wait_for(lambda: [s.status for s in inspector.servers()] == ["stopped"] * 2, "both to go quiet")
    assert soloq("server list").stdout.count("quiet") == 2

    soloq("server stop -y", f"{first.host}:{command.pid}")
    assert command.wait() == 0 and inspector.servers() == []
