{{- range $name := include "modelyard.services" . | splitList " " }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "modelyard.metadata" (list $ $name) | nindent 2 }}
  {{- with (include "modelyard.podValues" (list $ (get $.Values $name)) | fromJson).serviceAccountAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}

{{- $engines := .Values.engines }}
{{- $verbs := dict "deployer" "[create, patch, list, watch, delete]" "reaper" "[list, delete]" }}
{{- range $name, $onEngines := $verbs }}
{{- $metadata := include "modelyard.metadata" (list $ $name) | fromYaml }}
{{- $_ := set $metadata "namespace" (include "modelyard.engineNamespace" $) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- if eq $engines.runtime "kserve" }}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices], verbs: {{ $onEngines }}}
  {{- if eq $name "deployer" }}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  {{- end }}
  {{- else }}
  - {apiGroups: [apps], resources: [deployments], verbs: {{ $onEngines }}}
  - {apiGroups: [""], resources: [services], verbs: {{ $onEngines }}}
  {{- if eq $engines.autoscaler "keda" }}
  - {apiGroups: [keda.sh], resources: [scaledobjects], verbs: {{ $onEngines }}}
  {{- end }}
  {{- end }}
  {{- if eq $name "deployer" }}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  {{- else }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $metadata.name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
