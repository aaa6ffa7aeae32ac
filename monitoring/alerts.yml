# Prometheus alert rules for soloq. docs/alerts.md explains them, and alerts.test.yml tests them.
groups:
  - name: soloq
    rules:
      - alert: SoloqStoreDown
        expr: soloq_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The exporter cannot read Redis."
          description: "Enqueues and workers are probably failing too. Check Redis and the network."

      - alert: SoloqMetricsMissing
        expr: absent(soloq_store_up)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No soloq exporter is being scraped."
          description: "The other alerts cannot fire. Check that `soloq metrics` runs."

      - alert: SoloqShardDown
        expr: soloq_store_shards_down > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Part of the Redis Cluster is down."
          description: "Its queues wait and have no metrics. `soloq stats` names the shard."

      - alert: SoloqQueueHasNoWorker
        expr: |-
          soloq_queue_workers == 0
          and asynq_queue_paused_total == 0
          and (
            sum without (state) (asynq_tasks_enqueued_total{state=~"pending|active"})
            + soloq_tasks_due + soloq_tasks_aggregating
            + sum without (reason) (soloq_tasks_waiting{reason="limit"})
          ) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.queue }} has work and no worker."
          description: "Start a worker that serves it. `soloq server list` shows what runs."

      - alert: SoloqQueueIsSlow
        expr: asynq_queue_latency_seconds > 300 and asynq_queue_paused_total == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Tasks in queue {{ $labels.queue }} wait over 5 minutes for a worker."
          description: "Add workers, or find the slow task type on the Grafana board."

      - alert: SoloqQueueLeftPaused
        expr: asynq_queue_paused_total == 1 and ignoring (state) asynq_tasks_enqueued_total{state="pending"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} has been paused for an hour with tasks waiting."
          description: "Resume it with `soloq queue resume`, if that was not meant."

      - alert: SoloqTasksHaveNoHandler
        expr: max_over_time(soloq_tasks_waiting_oldest_seconds{reason="handler"}[2m]) > 900
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Workers have no handler for tasks in queue {{ $labels.queue }}."
          description: "They are archived after a day. `soloq queue inspect` names the type."

      - alert: SoloqTasksWaitTooLong
        expr: soloq_tasks_waiting_oldest_seconds{reason=~"key|limit"} > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A task in queue {{ $labels.queue }} has waited over an hour for a {{ $labels.reason }}."
          description: "Queue latency leaves such waits out. The queue's page leads to the tasks."

      - alert: SoloqWorkflowRunsHeld
        expr: soloq_workflow_runs{state="held"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workflow runs in queue {{ $labels.queue }} are held, because their code has changed."
          description: "`soloq workflow list --state held` names the step. Put the old code back, or guard the edit with flow.changed."

      - alert: SoloqWorkflowUndoFailed
        expr: soloq_workflow_runs{state="undo_failed"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Workflow runs in queue {{ $labels.queue }} ended without finishing their undos."
          description: "`soloq workflow list --state undo_failed` names the error. Fix it, and `soloq workflow retry` finishes the undoing."

      - alert: SoloqWorkflowWaitsTooLong
        expr: soloq_tasks_waiting_oldest_seconds{reason="workflow"} > 86400
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "A workflow in queue {{ $labels.queue }} has waited over a day."
          description: "Long sleeps and signals count too, so set the threshold to suit your workflows."

      - alert: SoloqLimitLeftPaused
        expr: soloq_limit_paused == 1 and soloq_limit_waiting > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Limit {{ $labels.limit }} has been paused for an hour with tasks waiting."
          description: "Resume it from the dashboard's Limits page, if that was not meant."

      - alert: SoloqManyAttemptsFail
        expr: |-
          rate(asynq_tasks_failed_total[10m]) / rate(asynq_tasks_processed_total[10m]) > 0.2
          and increase(asynq_tasks_failed_total[10m]) >= 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the attempts in queue {{ $labels.queue }} fail."
          description: "The dashboard groups the queue's retrying tasks by error."

      - alert: SoloqArchiveOverflows
        expr: increase(soloq_archive_dropped_total{reason="count"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The full archive of queue {{ $labels.queue }} is deleting failed tasks."
          description: "Run or delete archived tasks, or raise the archive's max_count."

      - alert: SoloqScheduleOverdue
        expr: soloq_schedule_overdue_seconds > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker has taken the due tick of schedule {{ $labels.schedule }}."
          description: "Start a worker of its app, or forget the schedule if it is gone."

      - alert: SoloqScheduleSkipsTicks
        expr: increase(soloq_schedule_skipped_total[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Schedule {{ $labels.schedule }} keeps skipping ticks."
          description: "Its page in the dashboard gives the reason for the last skip."

      - alert: SoloqOutboxUnreadable
        expr: soloq_outbox_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The exporter cannot read the outbox."
          description: "Check the database, and that the outbox table exists."

      - alert: SoloqOutboxIsBehind
        expr: soloq_outbox_oldest_unsent_age_seconds > 120
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Committed tasks in database {{ $labels.database }} are not reaching Redis."
          description: "Check Redis, and that a worker of the app runs."

      - alert: SoloqOutboxRowsFail
        expr: soloq_outbox_failing_rows > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Outbox rows in database {{ $labels.database }} cannot be sent."
          description: "The workers' logs give the error."
