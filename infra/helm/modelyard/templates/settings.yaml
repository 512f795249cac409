apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "modelyard.metadata" (list $ "settings") | nindent 2 }}
data:
  {{- include "modelyard.settings" . | nindent 2 }}
