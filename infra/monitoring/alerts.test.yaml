# For `promtool test rules`: checks that no alert fires while the system is healthy, and that each fires when it should.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'modelyard_ready{service="gateway"}', values: 1x60 stale}
      - {series: 'modelyard_ready{service="uploader"}', values: 1x40 0x60}
      - {series: 'modelyard_ready_workers{service="reaper"}', values: 1x40 0x60}
      - {series: 'modelyard_ready_workers{service="uploader"}', values: 0x100}
      - {series: 'modelyard_oldest_waiting_seconds{stage="upload"}', values: 0x40 0+60x60}
      - {series: 'modelyard_oldest_due_seconds{stage="reap"}', values: 0x40 0+60x60}
      - {series: 'modelyard_engine_alerts{code="engine_down"}', values: _x40 1x60}
      - {series: 'modelyard_failures_total{stage="upload", code="no_weights"}', values: 0+1x100}
      - {series: 'modelyard_failures_total{stage="upload", code="worker_died"}', values: _x70 1x30}
      - {series: 'modelyard_request_seconds_count{status="200"}', values: 0+100x100}
      - {series: 'modelyard_request_seconds_count{status="503"}', values: 0x40 0+50x60}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 39m, exp_samples: []}
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 90m
        exp_samples: [{labels: "{}", value: 8}]
