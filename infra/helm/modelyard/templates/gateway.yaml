apiVersion: v1
kind: Service
metadata:
  {{- include "modelyard.metadata" (list $ "gateway") | nindent 2 }}
spec:
  selector:
    {{- include "modelyard.selector" (list $ "gateway") | nindent 4 }}
  ports:
    - {name: http, port: 8750, targetPort: http}
{{- if gt (int .Values.gateway.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "modelyard.metadata" (list $ "gateway") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "modelyard.selector" (list $ "gateway") | nindent 6 }}
{{- end }}
{{- with $ingress := .Values.ingress }}
{{- if .host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "modelyard.metadata" (list $ "gateway") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: [{{ quote $ingress.host }}]}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $.Release.Name }}-gateway
                port: {name: http}
{{- end }}
{{- end }}
