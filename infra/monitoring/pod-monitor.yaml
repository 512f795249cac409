# For the Prometheus Operator, in the release's namespace. See docs/how-to/monitoring.md.
# The services. Also set the chart's `networkPolicy.metricsFrom`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: modelyard
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: modelyard
  podMetricsEndpoints:
    - port: health
---
# The engines, by whose requests KEDA scales a model. Also set the chart's `networkPolicy.enginesFrom`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: modelyard-engines
spec:
  # Engines usually have a namespace of their own.
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: modelyard
      app.kubernetes.io/component: engine
  podMetricsEndpoints:
    - port: http
      interval: 15s
