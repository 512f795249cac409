{{- /* Generated once: an upgrade reads them back from the cluster. */}}
{{- if not .Values.adminSecret }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "modelyard.adminSecret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "modelyard.metadata" (list $ "admin") | nindent 2 }}
data:
  admin-key: {{ dig "data" "admin-key" (printf "my_%s" (randAlphaNum 43) | b64enc) $old | quote }}
{{- end }}
{{- if not (or .Values.nats.url .Values.nats.secret) }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "modelyard.natsSecret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "modelyard.metadata" (list $ "nats") | nindent 2 }}
data:
  user: {{ b64enc "modelyard" | quote }}
  password: {{ dig "data" "password" (randAlphaNum 43 | b64enc) $old | quote }}
{{- end }}
{{- if not .Values.adminSecret }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "modelyard.tokenSecret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "modelyard.metadata" (list $ "tokens") | nindent 2 }}
  # The tokens in NATS's volumes outlive the release, and are useless without this key.
  annotations: {helm.sh/resource-policy: keep}
data:
  token-key: {{ dig "data" "token-key" (randAlphaNum 43 | b64enc) $old | quote }}
{{- end }}
