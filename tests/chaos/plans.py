"""What each size of run does."""

from tests.chaos.faults import ahead, network, processes, servers
from tests.chaos.stage import Plan

SEEDS = [1, 2, 3]
_SECONDS = 570
_FILLER = 0.7

_ANYWHERE = {
    processes.kill_child: 8,
    processes.kill_supervisor: 2,
    processes.stop_supervisor: 2,
    processes.freeze_child: 5,
    processes.freeze_worker_long: 1,
    processes.fork_producer: 4,
    processes.interrupt_producer: 4,
    processes.cancel_producer: 3,
    processes.flood: 4,
    processes.cancel_tag: 4,
    servers.flush_scripts: 4,
    ahead.kill_while_ahead: 2,
}

FULL = [
    Plan(
        "single",
        tasks=264_000,
        seconds=_SECONDS,
        filler=_FILLER,
        faults={
            processes.kill_child: 20,
            processes.kill_supervisor: 7,
            processes.stop_supervisor: 6,
            processes.freeze_child: 14,
            processes.freeze_child_for_good: 3,
            processes.freeze_supervisor: 8,
            processes.freeze_worker: 3,
            processes.freeze_worker_long: 3,
            processes.poison: 2,
            processes.stuck: 2,
            processes.hold_the_lock: 2,
            processes.fork_producer: 12,
            processes.interrupt_producer: 12,
            processes.cancel_producer: 10,
            processes.flood: 12,
            processes.cancel_tag: 8,
            network.partition_briefly: 14,
            network.partition: 4,
            network.partition_long: 3,
            network.partition_deaf: 2,
            network.stall_worker: 10,
            network.slow_worker: 12,
            network.partition_producer: 5,
            network.narrow_links: 8,
            network.large_tasks: 3,
            network.cut_connections: 16,
            network.drop_replies: 14,
            network.drop_replies_silently: 5,
            servers.restart_redis: 6,
            servers.kill_redis: 6,
            servers.long_outage: 2,
            servers.longest_outage: 1,
            servers.freeze_redis: 8,
            servers.flush_scripts: 10,
            servers.fill_memory: 10,
            servers.step_clock: 6,
            servers.swing_clock: 3,
            servers.address_failover: 6,
            ahead.kill_while_ahead: 4,
        },
    ),
    Plan(
        "sentinel",
        tasks=35_000,
        seconds=_SECONDS,
        filler=_FILLER,
        faults={servers.sentinel_failover: 8, servers.kill_sentinel_primary: 6, **_ANYWHERE},
        workers=(1, 1),
    ),
    Plan(
        "cluster",
        tasks=35_000,
        seconds=_SECONDS,
        filler=_FILLER,
        faults={
            servers.cluster_failover: 8,
            servers.migrate_slot: 8,
            servers.kill_cluster_primary: 6,
            **_ANYWHERE,
        },
        workers=(1, 1),
    ),
]


def scaled(plan, factor):
    """A shorter or longer run at the same pace, in which each fault still strikes."""
    faults = {fault: max(1, round(count * factor)) for fault, count in plan.faults.items()}
    return plan._replace(tasks=round(plan.tasks * factor), seconds=plan.seconds * factor, faults=faults)


# The faults that take a lease to pass come first.
_EACH_ONCE = (
    *(network.partition_deaf, processes.freeze_worker_long, processes.kill_supervisor, processes.stuck),
    *(network.drop_replies, processes.fork_producer, processes.kill_child, servers.flush_scripts),
    *(servers.fill_memory, processes.stop_supervisor, network.cut_connections, processes.interrupt_producer),
    *(processes.freeze_child, servers.restart_redis, processes.cancel_producer, processes.freeze_supervisor),
    *(network.drop_replies_silently, servers.step_clock, network.slow_worker, servers.address_failover),
    *(network.large_tasks, network.partition_briefly, servers.kill_redis, servers.freeze_redis),
    *(processes.cancel_tag, processes.flood, ahead.kill_while_ahead),
)
SHORT = Plan("single", 2_500, 12, dict.fromkeys(_EACH_ONCE, 1), workers=(1, 1, 1), lease=5, shuffled=False)

SABOTAGE = Plan(
    "single", 2_000, 3, {servers.sabotage: 1}, workers=(1, 1), lease=2, env={"SOLOQ_CHAOS_SABOTAGE": "1"}
)
