"""The peer itself, so that a failure elsewhere points at soloq."""

from tests.support.servers import wait_for


def test_the_peer_schedules_aggregates_and_inspects(go):
    entry = go.schedule("@every 1s", "tick", b"x", queue="low", max_retry=3)
    for payload in b"a", b"a":
        go.enqueue("member", payload, group="g")
    assert [(group.Group, group.Size) for group in go.Groups("default")] == [("g", 2)]
    go.serve(aggregate="batch", group_max_size=2)

    assert [(run.Type, run.Payload) for run in go.wait_for_runs(1)] == [("batch", b"a,a")]
    assert wait_for(lambda: go.ListSchedulerEnqueueEvents(entry), "a tick")[0].EnqueuedAt
    assert go.SchedulerEntries()[0].Opts == ['Queue("low")', "MaxRetry(3)"]
    assert go.Servers()[0].Queues == {"default": 1}
    assert go.ListPendingTasks("low")[0].State == "pending"
    assert go.ListRetryTasks("low") == []
