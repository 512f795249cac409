{{/* Names, labels and addresses. A template that is about one component takes (list $ "component"). */}}

{{- define "modelyard.services" -}}
gateway uploader deployer checker reaper arena evaluator
{{- end }}

{{- define "modelyard.releaseLabels" -}}
app.kubernetes.io/name: modelyard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "modelyard.selector" -}}
{{ include "modelyard.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "modelyard.labels" -}}
{{- $ := first . -}}
{{ include "modelyard.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "modelyard.metadata" -}}
{{- $ := first . -}}
name: {{ $.Release.Name }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "modelyard.labels" . | nindent 2 }}
{{- end }}

{{- define "modelyard.engineNamespace" -}}
{{ .Values.engines.namespace | default .Release.Namespace }}
{{- end }}

{{- define "modelyard.adminSecret" -}}
{{ .Values.adminSecret | default (printf "%s-admin" .Release.Name) }}
{{- end }}

{{- define "modelyard.tokenSecret" -}}
{{ .Values.adminSecret | default (printf "%s-tokens" .Release.Name) }}
{{- end }}

{{/* Empty for your own NATS without credentials. */}}
{{- define "modelyard.natsSecret" -}}
{{ .Values.nats.secret | default (empty .Values.nats.url | ternary (printf "%s-nats" .Release.Name) "") }}
{{- end }}

{{- define "modelyard.natsDomain" -}}
{{ .Release.Name }}-nats.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Each bundled server's address, comma-separated, from (list $ "what precedes the host" port). */}}
{{- define "modelyard.natsServers" -}}
{{- $ := first . }}
{{- $scheme := index . 1 }}
{{- $port := last . }}
{{- range $number := until (int $.Values.nats.replicas) }}
{{- if $number }},{{ end }}
{{- $scheme }}{{ $.Release.Name }}-nats-{{ $number }}.{{ include "modelyard.natsDomain" $ }}:{{ $port }}
{{- end }}
{{- end }}
