{{- /*
No hook: an early one would run before the bundled NATS exists, and a late one only after `--wait` has waited for
ScaledObjects that need the consumers. A Job cannot change, so each revision, and each new spec, has a new name.
*/}}
{{- define "modelyard.provisionPod" -}}
{{- $own := include "modelyard.podValues" (list $ dict) | fromJson -}}
metadata:
  {{- include "modelyard.podMetadata" (list $ "provision" $own (include "modelyard.settings" $)) | nindent 2 }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "modelyard.podSpec" (list $ $own) | nindent 2 }}
  containers:
    - name: provision
      {{- include "modelyard.container" (list $ "slim") | nindent 6 }}
      args: [provision]
      envFrom:
        - configMapRef: {name: {{ .Release.Name }}-settings}
      env:
        {{- include "modelyard.natsVariables" $ | trim | nindent 8 }}
        {{- include "modelyard.items" $own.env | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 512Mi}
      volumeMounts:
        {{- include "modelyard.volumeMounts" $ | nindent 8 }}
        {{- include "modelyard.items" $own.volumeMounts | nindent 8 }}
  volumes:
    {{- include "modelyard.volumes" $ | nindent 4 }}
    {{- include "modelyard.items" $own.volumes | nindent 4 }}
{{- end }}
{{- $pod := include "modelyard.provisionPod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-provision-{{ print .Release.Revision $pod | sha256sum | trunc 8 }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "modelyard.labels" (list $ "provision") | nindent 4 }}
spec:
  backoffLimit: 4
  template:
    {{- $pod | nindent 4 }}
