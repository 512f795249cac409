{{- /* Refuses what the schema cannot express, or could not explain. It renders nothing. */}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
{{- fail "The release's name starts the names of Services and pods: use a letter, then up to 39 letters, digits and hyphens." }}
{{- end }}

{{- with .Values.nats }}
{{- if .url }}
{{- if contains "@" .url }}
{{- fail "nats.url would show its credentials in a ConfigMap; put them in nats.secret." }}
{{- end }}
{{- if and $.Values.keda.enabled (not .monitorUrl) }}
{{- fail "KEDA reads the lag from your NATS's monitoring port; set nats.monitorUrl." }}
{{- end }}
{{- else }}
{{- if ne .auth "password" }}
{{- fail "The bundled NATS takes nats.auth=password; set nats.url to use your own." }}
{{- end }}
{{- if and .tls.clientSecret (not .tls.secret) }}
{{- fail "nats.tls.clientSecret needs nats.tls.secret, the bundled servers' certificate." }}
{{- end }}
{{- /* A server that joins or leaves a cluster may discard its streams, and the log with them. */}}
{{- with lookup "apps/v1" "StatefulSet" $.Release.Namespace (printf "%s-nats" $.Release.Name) }}
{{- $installed := dig "metadata" "annotations" "modelyard.dev/servers" "" . }}
{{- if and $installed (ne $installed (toString $.Values.nats.replicas)) }}
{{- fail (printf "The bundled NATS was installed with nats.replicas=%s, and changing that could lose events." $installed) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- with .Values.engines }}
{{- if and (eq .autoscaler "kserve") (ne .runtime "kserve") }}
{{- fail "engines.autoscaler=kserve needs engines.runtime=kserve." }}
{{- end }}
{{- if and (eq .autoscaler "keda") (not .prometheusUrl) }}
{{- fail "engines.autoscaler=keda needs engines.prometheusUrl." }}
{{- end }}
{{- end }}

{{- range $name, $_ := .Files.Get "consumers.yaml" | fromYaml }}
{{- with get $.Values $name }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "%s.minReplicas is above %s.maxReplicas." $name $name) }}
{{- end }}
{{- end }}
{{- end }}
