# Prometheus alert rules for seawall's metrics. The thresholds are starting points: adapt them.
# Every process reports the same figures for its store, so those rules use `max`.
groups:
  - name: seawall-policies
    rules:
      - alert: SeawallBreakerOpen
        # An open breaker is half-open while it probes, which must not restart the timer.
        expr: max by (job, name) (resilience4j_circuitbreaker_state{state=~"open|half_open"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Breaker {{ $labels.name }} is open."

      - alert: SeawallBreakerForcedOpen
        expr: max by (job, name) (resilience4j_circuitbreaker_state{state="forced_open"}) == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Breaker {{ $labels.name }} is still forced open."

      - alert: SeawallUnguardedCallsFail
        expr: |
          sum by (job, name) (rate(resilience4j_circuitbreaker_calls_seconds_count{kind="failed"}[5m]))
            / sum by (job, name) (rate(resilience4j_circuitbreaker_calls_seconds_count{kind!="ignored"}[5m]))
            >= 0.5
          and max by (job, name) (resilience4j_circuitbreaker_state{state=~"disabled|metrics_only"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Breaker {{ $labels.name }} cannot open, and {{ $value | humanizePercentage }} of its calls fail."

  - name: seawall-service
    rules:
      - alert: SeawallStoreDown
        expr: min by (job) (seawall_store_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The store does not answer. The alerts about queues and runs may be silent."

      - alert: SeawallHealthCheckDown
        expr: max by (job, name) (seawall_health_check_status{status="down"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Health check {{ $labels.name }} is down."

      - alert: SeawallWorkerStalled
        expr: max by (job, instance) (seawall_worker_stalled) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No attempt starts or ends in a worker on {{ $labels.instance }}."

  - name: seawall-work
    rules:
      - alert: SeawallJobsWithoutWorker
        expr: max by (job, name) (seawall_queue_jobs_without_worker) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Jobs wait in {{ $labels.name }}, and no worker has their task."

      - alert: SeawallRunsWithoutWorker
        expr: max by (job, name) (seawall_workflow_runs_without_worker) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Runs of {{ $labels.name }} wait, and no worker has their version."

      - alert: SeawallQueueBehind
        expr: |
          max by (job, name) (seawall_queue_oldest_age_seconds) > 900
          unless max by (job, name) (seawall_queue_paused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The oldest job in {{ $labels.name }} has waited for {{ $value | humanizeDuration }}."

      - alert: SeawallQueuePaused
        expr: |
          max by (job, name) (seawall_queue_jobs{state="ready"}) > 0
          and max by (job, name) (seawall_queue_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.name }} is still paused, and jobs wait in it."

      - alert: SeawallJobsDie
        # Dead jobs are kept for days, so this looks at new ones.
        expr: max by (job, name) (max_over_time(seawall_queue_job_rate{kind="dead"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Jobs in {{ $labels.name }} have run out of attempts."

      - alert: SeawallRunsNeedAttention
        expr: max by (job, name) (seawall_workflow_runs{status="needs_attention"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "Runs of {{ $labels.name }} need a person to decide."

      - alert: SeawallScheduleOverdue
        expr: max by (job, queue, name) (seawall_schedule_overdue_seconds) > 300
        labels: {severity: warning}
        annotations:
          summary: "Schedule {{ $labels.name }} is {{ $value | humanizeDuration }} overdue."
