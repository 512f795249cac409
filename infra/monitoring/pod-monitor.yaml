# For the Prometheus Operator, in the release's namespace. Also set the chart's `networkPolicy.metricsFrom`.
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
