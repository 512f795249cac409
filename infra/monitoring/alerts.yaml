# Prometheus rules. Every gateway reports the whole installation, hence `max`. docs/how-to/monitoring.md says what to do.
groups:
  - name: modelyard
    rules:
      - alert: ModelyardGatewayMissing
        expr: absent(modelyard_ready{service="gateway"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway reports, so there is no API and the other alerts are blind.
      - alert: ModelyardWorkerUnready
        expr: modelyard_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.service }} takes no work. `modelyard doctor` says why."
      - alert: ModelyardServiceDown
        # The uploader and the checker may be scaled to zero.
        expr: max by (service) (modelyard_ready_workers{service=~"deployer|reaper|arena"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No {{ $labels.service }} is ready, so GPUs may be paid for and not used."
      - alert: ModelyardBacklogOld
        expr: max by (stage) (modelyard_oldest_waiting_seconds{stage!="reap"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A submission has waited over half an hour for its {{ $labels.stage }} stage."
      - alert: ModelyardTeardownStuck
        expr: max(modelyard_oldest_due_seconds{stage="reap"}) > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A teardown has not finished in ten minutes, and its GPU may still be held.
      - alert: ModelyardEnginesInTrouble
        expr: max by (code) (modelyard_engine_alerts) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A deployed model has the alert {{ $labels.code }}."
      - alert: ModelyardFailingItself
        # `increase` misses a series' first count, so one that is new is named too.
        expr: |
          sum by (stage, code) (
            increase(modelyard_failures_total{code=~"internal_error|worker_died|store_busy|artifact_.*"}[30m]) > 0
            or modelyard_failures_total{code=~"internal_error|worker_died|store_busy|artifact_.*"}
            unless modelyard_failures_total offset 30m
          )
        labels: {severity: warning}
        annotations:
          summary: "Submissions failed at {{ $labels.stage }} with {{ $labels.code }}, which is seldom their own fault."
      - alert: ModelyardGatewayErrors
        expr: |
          sum(rate(modelyard_request_seconds_count{status=~"5.."}[5m])) / sum(rate(modelyard_request_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests get a 5xx.
