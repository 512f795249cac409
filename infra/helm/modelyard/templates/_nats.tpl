{{/* The bundled servers' configuration. NATS reads $NAME from the pod's variables. */}}
{{- define "modelyard.natsConfig" -}}
{{- $tls := .Values.nats.tls -}}
server_name: $POD_NAME
listen: 0.0.0.0:4222
http: 0.0.0.0:8222
authorization {
  user: $QUOTED_USER
  password: $QUOTED_PASSWORD
}
jetstream {
  store_dir: /var/lib/nats
  # By default NATS acknowledges at once and syncs every two minutes.
  sync_interval: always
}
{{- if $tls.secret }}
tls {
  {{- include "modelyard.natsCertificate" . | nindent 2 }}
  verify: {{ not (empty $tls.clientSecret) }}
}
{{- end }}
{{- if gt (int .Values.nats.replicas) 1 }}
cluster {
  name: modelyard
  listen: 0.0.0.0:6222
  # Clients know every server by name; a pod's address would go stale, and is in no certificate.
  no_advertise: true
  authorization {
    user: route
    password: $QUOTED_PASSWORD
  }
  routes: $ROUTES
  {{- if $tls.secret }}
  tls {
    {{- include "modelyard.natsCertificate" . | nindent 4 }}
  }
  {{- end }}
}
{{- end }}
{{- end }}

{{- define "modelyard.natsCertificate" -}}
cert_file: /etc/nats-tls/tls.crt
key_file: /etc/nats-tls/tls.key
ca_file: /etc/nats-tls/ca.crt
{{- end }}
