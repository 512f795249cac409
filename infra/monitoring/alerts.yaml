# Prometheus alert rules. docs/how-to/monitoring.md says what to do when one fires.
# Every gateway reports values for the whole installation, so the rules take the `max` over gateways.
groups:
  - name: modelyard
    rules:
      - alert: ModelyardGatewayMissing
        expr: absent(modelyard_ready{service="gateway"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway is reporting metrics. The API is unavailable, and alerts that need those metrics cannot fire.
      - alert: ModelyardWorkerUnready
        expr: modelyard_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "One {{ $labels.service }} is not accepting work. Run `modelyard doctor` to see why."
      - alert: ModelyardServiceDown
        # The uploader, the checker and the evaluator may be scaled to zero.
        expr: max by (service) (modelyard_ready_workers{service=~"deployer|reaper|arena"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No {{ $labels.service }} is ready. You may be paying for GPUs that are not used."
      - alert: ModelyardBacklogOld
        expr: max by (stage) (modelyard_oldest_waiting_seconds{stage!~"reap|evaluate|fidelity"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A submission has waited more than 30 minutes for its {{ $labels.stage }} stage."
      - alert: ModelyardEvaluatorMissing
        # An evaluation may wait for long for its models or its judge, so only the lack of a worker is a fault.
        expr: max(modelyard_backlog{stage=~"evaluate|fidelity"}) > 0 and max(modelyard_ready_workers{service="evaluator"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Evaluations or measurements of fidelity are waiting, and no evaluator is ready.
      - alert: ModelyardTeardownStuck
        expr: max(modelyard_oldest_due_seconds{stage="reap"}) > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A teardown has not finished after 10 minutes. The model may still be holding its GPU.
      - alert: ModelyardEnginesInTrouble
        expr: max by (code) (modelyard_engine_alerts) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A deployed model has the alert {{ $labels.code }}."
      - alert: ModelyardFailingItself
        # `increase` misses the first count of a new series, so the rule also matches series that are new.
        expr: |
          sum by (stage, code) (
            increase(modelyard_failures_total{code=~"internal_error|worker_died|store_busy|artifact_.*"}[30m]) > 0
            or modelyard_failures_total{code=~"internal_error|worker_died|store_busy|artifact_.*"}
            unless modelyard_failures_total offset 30m
          )
        labels: {severity: warning}
        annotations:
          summary: "Submissions failed at the {{ $labels.stage }} stage with {{ $labels.code }}. The cause is usually the system, not the submission."
      - alert: ModelyardGatewayErrors
        expr: |
          sum(rate(modelyard_request_seconds_count{status=~"5.."}[5m])) / sum(rate(modelyard_request_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of requests fail with a 5xx status.
