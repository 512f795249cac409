{{- /* Ingress only: where the Hub, external judges, the store and the API server are, the chart cannot know. */}}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "modelyard.metadata" (list $ "closed") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "modelyard.releaseLabels" $ | nindent 6 }}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "modelyard.metadata" (list $ "gateway") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "modelyard.selector" (list $ "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8750}]
      {{- with .gatewayFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- $metadata := include "modelyard.metadata" (list $ "engines") | fromYaml }}
  {{- set $metadata "namespace" (include "modelyard.engineNamespace" $) | toYaml | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/managed-by: modelyard
      app.kubernetes.io/component: engine
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
          podSelector:
            matchLabels:
              {{- include "modelyard.releaseLabels" $ | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [gateway, checker, evaluator, deployer]}
        {{- include "modelyard.items" .enginesFrom | nindent 8 }}
    - ports: [{port: 8001}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
          podSelector:
            matchLabels:
              {{- include "modelyard.selector" (list $ "deployer") | nindent 14 }}
{{- with .metricsFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "modelyard.metadata" (list $ "metrics") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "modelyard.releaseLabels" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8751}]
      from:
        {{- toYaml . | nindent 8 }}
{{- end }}
{{- if not $.Values.nats.url }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "modelyard.metadata" (list $ "nats") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "modelyard.selector" (list $ "nats") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 4222}]
      from:
        - podSelector:
            matchLabels:
              {{- include "modelyard.releaseLabels" $ | nindent 14 }}
        {{- include "modelyard.items" .natsFrom | nindent 8 }}
    - ports: [{port: 6222}]
      from:
        - podSelector:
            matchLabels:
              {{- include "modelyard.selector" (list $ "nats") | nindent 14 }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- if and $.Values.keda.enabled .kedaFrom }}
    - ports: [{port: 8222}]
      from:
        {{- toYaml .kedaFrom | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
