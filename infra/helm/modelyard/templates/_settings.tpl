{{/* The variables that every service gets, and what a client of NATS needs from Secrets. */}}

{{- define "modelyard.settings" -}}
{{- $nats := .Values.nats }}
{{- $engines := .Values.engines }}
{{- $s3 := .Values.s3 }}
{{- $secured := or $nats.tls.secret $nats.tls.clientSecret }}
{{- $bundled := include "modelyard.natsServers" (list . (empty $secured | ternary "nats://" "tls://") 4222) }}
{{- $mapped := dict
  "home" "/var/lib/modelyard"
  "host" "0.0.0.0"
  "port" 8750
  "health_port" 8751
  "nats_url" ($nats.url | default $bundled)
  "nats_replicas" $nats.replicas
  "nats_creds" (and $nats.secret (eq $nats.auth "creds") "/etc/modelyard/nats/creds")
  "nats_ca" (and $nats.tls.secret "/etc/modelyard/nats/ca.crt")
  "nats_cert" (and $nats.tls.clientSecret "/etc/modelyard/nats/tls.crt")
  "nats_key" (and $nats.tls.clientSecret "/etc/modelyard/nats/tls.key")
  "s3_endpoint" $s3.endpoint
  "s3_bucket" $s3.bucket
  "s3_region" $s3.region
  "s3_addressing" $s3.addressing
  "runtime" $engines.runtime
  "namespace" (include "modelyard.engineNamespace" .)
  "hardware" $engines.hardware
  "engine_image" $engines.image
  "engine_secret" $engines.secret
  "engine_cache" $engines.cache
  "engine_pod" $engines.pod
  "fetch_image" .Values.images.slim
  "autoscaler" $engines.autoscaler
  "autoscale_max" $engines.autoscaleMax
  "autoscale_target" $engines.autoscaleTarget
  "prometheus_url" $engines.prometheusUrl
}}
{{- $settings := deepCopy (.Values.settings | default dict) }}
{{- range $name, $value := $mapped }}
{{- if $value }}{{ $_ := set $settings $name $value }}{{ end }}
{{- end }}
{{- $variables := dict }}
{{- range $name, $value := $settings }}
{{- if not (kindIs "invalid" $value) }}
{{- /* As JSON a large number stays whole; printed, it would get an exponent. */}}
{{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
{{- $_ := set $variables (printf "MODELYARD_%s" (upper $name)) $text }}
{{- end }}
{{- end }}
{{- toYaml $variables }}
{{- end }}

{{- define "modelyard.natsVariables" -}}
{{- with $secret := include "modelyard.natsSecret" . }}
{{- range $key := get (dict "password" (list "user" "password") "token" (list "token") "creds" list) $.Values.nats.auth }}
{{ include "modelyard.secretVariable" (list (printf "MODELYARD_NATS_%s" (upper $key)) $secret $key) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Each key is named, so that no service sees the servers' private key beside ca.crt. */}}
{{- define "modelyard.natsFiles" -}}
{{- with .Values.nats }}
{{- if and .secret (eq .auth "creds") }}
- secret: {name: {{ quote .secret }}, items: [{key: creds, path: creds}]}
{{- end }}
{{- with .tls.secret }}
- secret: {name: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}
{{- with .tls.clientSecret }}
- secret: {name: {{ quote . }}, items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]}
{{- end }}
{{- end }}
{{- end }}

{{- define "modelyard.volumes" -}}
- {name: home, emptyDir: {}}
- {name: tmp, emptyDir: {}}
{{- with include "modelyard.natsFiles" . }}
- name: nats
  projected:
    sources:
      {{- trim . | nindent 6 }}
{{- end }}
{{- end }}

{{- define "modelyard.volumeMounts" -}}
- {name: home, mountPath: /var/lib/modelyard}
- {name: tmp, mountPath: /tmp}
{{- if include "modelyard.natsFiles" . }}
- {name: nats, mountPath: /etc/modelyard/nats, readOnly: true}
{{- end }}
{{- end }}
