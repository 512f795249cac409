{{- if .Values.keda.enabled }}
{{- /* KEDA finds a consumer's leader at <server name>.<this host>, so the host is a headless Service. */}}
{{- $bundled := printf "http://%s:8222" (include "modelyard.natsDomain" .) }}
{{- $monitor := empty .Values.nats.url | ternary $bundled .Values.nats.monitorUrl | urlParse }}
{{- range $name, $streams := .Files.Get "consumers.yaml" | fromYaml }}
{{- $own := get $.Values $name }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "modelyard.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name }}-{{ $name }}}
  minReplicaCount: {{ $own.minReplicas }}
  maxReplicaCount: {{ $own.maxReplicas }}
  {{- if not $own.minReplicas }}
  pollingInterval: 5
  {{- end }}
  triggers:
    {{- range $stream, $consumers := $streams }}
    {{- range $consumers }}
    - type: nats-jetstream
      name: {{ . }}
      metadata:
        natsServerMonitoringEndpoint: {{ quote $monitor.host }}
        useHttps: {{ eq $monitor.scheme "https" | quote }}
        account: {{ empty $.Values.nats.url | ternary "$G" $.Values.nats.account | quote }}
        stream: {{ $stream }}
        consumer: {{ . }}
        # Lag counts running jobs too, so this asks for a pod for each job, and for none only when all are done.
        lagThreshold: "1"
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
