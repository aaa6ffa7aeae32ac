"""What each size of run does."""

from tests.chaos import faults as f
from tests.chaos.stage import Plan

_ON_WORKERS = {f.kill_child: 4, f.stop_supervisor: 1, f.freeze_child: 2, f.flush_scripts: 2}

FULL = [
    Plan(
        "single",
        tasks=165_000,
        seconds=230,
        faults={
            f.kill_child: 34,
            f.kill_supervisor: 12,
            f.stop_supervisor: 10,
            f.freeze_child: 16,
            f.freeze_child_for_good: 4,
            f.freeze_supervisor: 8,
            f.freeze_all: 4,
            f.poison: 3,
            f.stuck: 3,
            f.hold_the_lock: 2,
            f.restart_redis: 6,
            f.kill_redis: 6,
            f.long_outage: 1,
            f.flush_scripts: 14,
            f.fill_memory: 12,
            f.cut_connections: 22,
            f.drop_replies: 22,
            f.drop_replies_silently: 6,
            f.stall_connections: 8,
        },
    ),
    Plan(
        "sentinel",
        tasks=22_000,
        seconds=40,
        faults={f.sentinel_failover: 2, f.kill_primary: 1, **_ON_WORKERS},
    ),
    Plan(
        "cluster", tasks=15_000, seconds=25, faults={f.cluster_failover: 3, f.migrate_slot: 3, **_ON_WORKERS}
    ),
]

# The faults that take a lease to pass come first.
_EACH_ONCE = (
    *(f.kill_supervisor, f.freeze_all, f.stuck, f.drop_replies, f.kill_child, f.flush_scripts, f.fill_memory),
    *(f.stop_supervisor, f.cut_connections, f.freeze_child, f.restart_redis, f.freeze_supervisor),
    *(f.drop_replies_silently, f.kill_redis, f.stall_connections),
)
SHORT = [Plan("single", 2_000, 8, dict.fromkeys(_EACH_ONCE, 1), workers=(1, 1), shuffled=False)]

SABOTAGE = [Plan("single", 300, 1, {f.sabotage: 1}, workers=(1,))]
