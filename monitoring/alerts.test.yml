# Run with: promtool test rules alerts.test.yml
# Each alert is silent at first, then fires for the series named bad and for no other.
rule_files: [alerts.yml]
tests:
  - name: SoloqStoreDown
    interval: 1m
    input_series:
      - {series: 'soloq_store_up{job="bad"}', values: 0+0x90}
      - {series: 'soloq_store_up{job="fine"}', values: 1+0x90}
    alert_rule_test:
      - {alertname: SoloqStoreDown, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqStoreDown", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqStoreDown", job="bad", severity="critical"}', value: 1}
  - name: SoloqMetricsMissing
    interval: 1m
    input_series:
      - {series: 'soloq_store_up', values: 1+0x10}
    alert_rule_test:
      - {alertname: SoloqMetricsMissing, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqMetricsMissing", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqMetricsMissing", severity="warning"}', value: 1}
  - name: SoloqShardDown
    interval: 1m
    input_series:
      - {series: 'soloq_store_shards_down{job="bad"}', values: 1+0x90}
      - {series: 'soloq_store_shards_down{job="fine"}', values: 0+0x90}
    alert_rule_test:
      - {alertname: SoloqShardDown, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqShardDown", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqShardDown", job="bad", severity="critical"}', value: 1}
  - name: SoloqQueueHasNoWorker
    interval: 1m
    input_series:
      - {series: 'soloq_queue_workers{queue="bad"}', values: 0+0x90}
      - {series: 'asynq_queue_paused_total{queue="bad"}', values: 0+0x90}
      - {series: 'asynq_tasks_enqueued_total{queue="bad",state="pending"}', values: 0+0x90}
      - {series: 'soloq_tasks_due{queue="bad"}', values: 0+0x90}
      - {series: 'soloq_tasks_aggregating{queue="bad"}', values: 0+0x90}
      - {series: 'soloq_tasks_waiting{queue="bad",reason="limit"}', values: 98964+0x90}
      - {series: 'soloq_queue_workers{queue="served"}', values: 1+0x90}
      - {series: 'asynq_queue_paused_total{queue="served"}', values: 0+0x90}
      - {series: 'asynq_tasks_enqueued_total{queue="served",state="pending"}', values: 5+0x90}
      - {series: 'soloq_tasks_due{queue="served"}', values: 0+0x90}
      - {series: 'soloq_tasks_aggregating{queue="served"}', values: 0+0x90}
      - {series: 'soloq_tasks_waiting{queue="served",reason="limit"}', values: 0+0x90}
      - {series: 'soloq_queue_workers{queue="paused"}', values: 0+0x90}
      - {series: 'asynq_queue_paused_total{queue="paused"}', values: 1+0x90}
      - {series: 'asynq_tasks_enqueued_total{queue="paused",state="pending"}', values: 5+0x90}
      - {series: 'soloq_tasks_due{queue="paused"}', values: 0+0x90}
      - {series: 'soloq_tasks_aggregating{queue="paused"}', values: 0+0x90}
      - {series: 'soloq_tasks_waiting{queue="paused",reason="limit"}', values: 0+0x90}
      - {series: 'soloq_queue_workers{queue="empty"}', values: 0+0x90}
      - {series: 'asynq_queue_paused_total{queue="empty"}', values: 0+0x90}
      - {series: 'asynq_tasks_enqueued_total{queue="empty",state="pending"}', values: 0+0x90}
      - {series: 'soloq_tasks_due{queue="empty"}', values: 0+0x90}
      - {series: 'soloq_tasks_aggregating{queue="empty"}', values: 0+0x90}
      - {series: 'soloq_tasks_waiting{queue="empty",reason="limit"}', values: 0+0x90}
    alert_rule_test:
      - {alertname: SoloqQueueHasNoWorker, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqQueueHasNoWorker", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqQueueHasNoWorker", queue="bad", severity="critical"}', value: 1}
  - name: SoloqQueueIsSlow
    interval: 1m
    input_series:
      - {series: 'asynq_queue_latency_seconds{queue="bad"}', values: 400+0x90}
      - {series: 'asynq_queue_latency_seconds{queue="fine"}', values: 400+0x90}
      - {series: 'asynq_queue_paused_total{queue="bad"}', values: 0+0x90}
      - {series: 'asynq_queue_paused_total{queue="fine"}', values: 1+0x90}
    alert_rule_test:
      - {alertname: SoloqQueueIsSlow, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqQueueIsSlow", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqQueueIsSlow", queue="bad", severity="warning"}', value: 1}
  - name: SoloqQueueLeftPaused
    interval: 1m
    input_series:
      - {series: 'asynq_queue_paused_total{queue="bad"}', values: 1+0x90}
      - {series: 'asynq_queue_paused_total{queue="fine"}', values: 1+0x90}
      - {series: 'asynq_tasks_enqueued_total{queue="bad",state="pending"}', values: 3+0x90}
      - {series: 'asynq_tasks_enqueued_total{queue="fine",state="pending"}', values: 0+0x90}
    alert_rule_test:
      - {alertname: SoloqQueueLeftPaused, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqQueueLeftPaused", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqQueueLeftPaused", queue="bad", severity="warning"}', value: 1}
  - name: SoloqTasksHaveNoHandler
    interval: 1m
    input_series:
      - {series: 'soloq_tasks_waiting_oldest_seconds{queue="bad",reason="handler"}', values: 0+60x90}
      - {series: 'soloq_tasks_waiting_oldest_seconds{queue="fine",reason="handler"}', values: 60+0x90}
    alert_rule_test:
      - {alertname: SoloqTasksHaveNoHandler, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqTasksHaveNoHandler", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqTasksHaveNoHandler", queue="bad", reason="handler", severity="critical"}', value: 1}
  - name: SoloqTasksWaitTooLong
    interval: 1m
    input_series:
      - {series: 'soloq_tasks_waiting_oldest_seconds{queue="bad",reason="limit"}', values: 0+60x90}
      - {series: 'soloq_tasks_waiting_oldest_seconds{queue="fine",reason="limit"}', values: 600+0x90}
    alert_rule_test:
      - {alertname: SoloqTasksWaitTooLong, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqTasksWaitTooLong", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqTasksWaitTooLong", queue="bad", reason="limit", severity="warning"}', value: 1}
  - name: SoloqWorkflowRunsHeld
    interval: 1m
    input_series:
      - {series: 'soloq_workflow_runs{queue="bad",state="held"}', values: 2+0x90}
      - {series: 'soloq_workflow_runs{queue="fine",state="held"}', values: 0+0x90}
      - {series: 'soloq_workflow_runs{queue="fine",state="live"}', values: 50+0x90}
    alert_rule_test:
      - {alertname: SoloqWorkflowRunsHeld, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqWorkflowRunsHeld", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqWorkflowRunsHeld", queue="bad", state="held", severity="warning"}', value: 1}
  - name: SoloqWorkflowUndoFailed
    interval: 1m
    input_series:
      - {series: 'soloq_workflow_runs{queue="bad",state="undo_failed"}', values: 1+0x90}
      - {series: 'soloq_workflow_runs{queue="fine",state="undo_failed"}', values: 0+0x90}
      - {series: 'soloq_workflow_runs{queue="fine",state="failed"}', values: 50+0x90}
    alert_rule_test:
      - {alertname: SoloqWorkflowUndoFailed, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqWorkflowUndoFailed", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqWorkflowUndoFailed", queue="bad", state="undo_failed", severity="critical"}', value: 1}
  - name: SoloqWorkflowWaitsTooLong
    interval: 1m
    input_series:
      - {series: 'soloq_tasks_waiting_oldest_seconds{queue="bad",reason="workflow"}', values: 90000+0x90}
      - {series: 'soloq_tasks_waiting_oldest_seconds{queue="fine",reason="workflow"}', values: 7200+0x90}
    alert_rule_test:
      - {alertname: SoloqWorkflowWaitsTooLong, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqWorkflowWaitsTooLong", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqWorkflowWaitsTooLong", queue="bad", reason="workflow", severity="info"}', value: 1}
  - name: SoloqLimitLeftPaused
    interval: 1m
    input_series:
      - {series: 'soloq_limit_paused{limit="bad"}', values: 1+0x90}
      - {series: 'soloq_limit_paused{limit="fine"}', values: 0+0x90}
      - {series: 'soloq_limit_waiting{limit="bad"}', values: 5+0x90}
      - {series: 'soloq_limit_waiting{limit="fine"}', values: 5+0x90}
    alert_rule_test:
      - {alertname: SoloqLimitLeftPaused, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqLimitLeftPaused", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqLimitLeftPaused", limit="bad", severity="warning"}', value: 1}
  - name: SoloqManyAttemptsFail
    interval: 1m
    input_series:
      - {series: 'asynq_tasks_failed_total{queue="bad"}', values: 0+5x90}
      - {series: 'asynq_tasks_failed_total{queue="fine"}', values: 0+5x90}
      - {series: 'asynq_tasks_processed_total{queue="bad"}', values: 0+10x90}
      - {series: 'asynq_tasks_processed_total{queue="fine"}', values: 0+100x90}
    alert_rule_test:
      - {alertname: SoloqManyAttemptsFail, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqManyAttemptsFail", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqManyAttemptsFail", queue="bad", severity="warning"}', value: 1}
  - name: SoloqArchiveOverflows
    interval: 1m
    input_series:
      - {series: 'soloq_archive_dropped_total{queue="bad",reason="count"}', values: 0+0x70 1+1x20}
      - {series: 'soloq_archive_dropped_total{queue="fine",reason="count"}', values: 7+0x90}
    alert_rule_test:
      - {alertname: SoloqArchiveOverflows, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqArchiveOverflows", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqArchiveOverflows", queue="bad", reason="count", severity="warning"}', value: 1}
  - name: SoloqScheduleOverdue
    interval: 1m
    input_series:
      - {series: 'soloq_schedule_overdue_seconds{schedule="bad"}', values: 0+60x90}
      - {series: 'soloq_schedule_overdue_seconds{schedule="fine"}', values: 0+0x90}
    alert_rule_test:
      - {alertname: SoloqScheduleOverdue, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqScheduleOverdue", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqScheduleOverdue", schedule="bad", severity="critical"}', value: 1}
  - name: SoloqScheduleSkipsTicks
    interval: 1m
    input_series:
      - {series: 'soloq_schedule_skipped_total{schedule="bad"}', values: 0+1x90}
      - {series: 'soloq_schedule_skipped_total{schedule="fine"}', values: 9+0x90}
    alert_rule_test:
      - {alertname: SoloqScheduleSkipsTicks, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqScheduleSkipsTicks", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqScheduleSkipsTicks", schedule="bad", severity="warning"}', value: 1}
  - name: SoloqOutboxUnreadable
    interval: 1m
    input_series:
      - {series: 'soloq_outbox_up{job="bad"}', values: 0+0x90}
      - {series: 'soloq_outbox_up{job="fine"}', values: 1+0x90}
    alert_rule_test:
      - {alertname: SoloqOutboxUnreadable, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqOutboxUnreadable", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqOutboxUnreadable", job="bad", severity="warning"}', value: 1}
  - name: SoloqOutboxIsBehind
    interval: 1m
    input_series:
      - {series: 'soloq_outbox_oldest_unsent_age_seconds{database="bad"}', values: 0+60x90}
      - {series: 'soloq_outbox_oldest_unsent_age_seconds{database="fine"}', values: 2+0x90}
    alert_rule_test:
      - {alertname: SoloqOutboxIsBehind, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqOutboxIsBehind", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqOutboxIsBehind", database="bad", severity="critical"}', value: 1}
  - name: SoloqOutboxRowsFail
    interval: 1m
    input_series:
      - {series: 'soloq_outbox_failing_rows{database="bad"}', values: 1+0x90}
      - {series: 'soloq_outbox_failing_rows{database="fine"}', values: 0+0x90}
    alert_rule_test:
      - {alertname: SoloqOutboxRowsFail, eval_time: 0m}
    promql_expr_test:
      - expr: ALERTS{alertname="SoloqOutboxRowsFail", alertstate="firing"}
        eval_time: 80m
        exp_samples:
          - {labels: 'ALERTS{alertstate="firing", alertname="SoloqOutboxRowsFail", database="bad", severity="warning"}', value: 1}
