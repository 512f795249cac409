{{/* What all pods share. */}}

{{/* `pods` with one component's own values over it, as JSON, from (list $ values). */}}
{{- define "modelyard.podValues" -}}
{{- $shared := (first .).Values.pods }}
{{- $own := last . }}
{{- $merged := mergeOverwrite (deepCopy $shared) (deepCopy $own) }}
{{- range $key := list "env" "volumes" "volumeMounts" "tolerations" }}
{{- $_ := set $merged $key (concat (get $shared $key | default list) (get $own $key | default list)) }}
{{- end }}
{{- toJson $merged }}
{{- end }}

{{/* From (list $ "component" podValues configuration). A changed configuration replaces the pods. */}}
{{- define "modelyard.podMetadata" -}}
{{- $pod := index . 2 -}}
labels:
  {{- merge (include "modelyard.labels" (slice . 0 2) | fromYaml) ($pod.labels | default dict) | toYaml | nindent 2 }}
annotations:
  modelyard.dev/configuration: {{ last . | sha256sum | quote }}
  {{- with $pod.annotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* From (list $ podValues). */}}
{{- define "modelyard.podSpec" -}}
{{- $pod := last . -}}
# A Service named `modelyard` would set MODELYARD_PORT.
enableServiceLinks: false
securityContext:
  {{- $fixed := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
  {{- mergeOverwrite $fixed ($pod.securityContext | default dict) | toYaml | nindent 2 }}
{{- with (first .).Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with get $pod $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* From (list $ "key of images"). */}}
{{- define "modelyard.container" -}}
{{- $images := (first .).Values.images -}}
image: {{ get $images (last .) | required (printf "Set images.%s; see docs/how-to/kubernetes.md." (last .)) | quote }}
imagePullPolicy: {{ $images.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* From (list "VARIABLE" "secret" "key"). */}}
{{- define "modelyard.secretVariable" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . }}}
{{- end }}

{{/* The items of a list, or nothing where toYaml would give `[]`. */}}
{{- define "modelyard.items" -}}
{{- with . }}{{ toYaml . }}{{ end }}
{{- end }}
