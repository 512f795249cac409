{{- range $name := include "modelyard.services" . | splitList " " }}
{{- $own := include "modelyard.podValues" (list $ (get $.Values $name)) | fromJson }}
{{- $isGateway := eq $name "gateway" }}
{{- $isUploader := eq $name "uploader" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "modelyard.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- if or (has $name (list "gateway" "arena")) (not $.Values.keda.enabled) }}
  replicas: {{ $own.replicas }}
  {{- end }}
  {{- if $own.gpus }}
  # A further pod might wait for ever for the GPU that the old one holds.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "modelyard.selector" (list $ $name) | nindent 6 }}
  template:
    metadata:
      {{- include "modelyard.podMetadata" (list $ $name $own (include "modelyard.settings" $)) | nindent 6 }}
    spec:
      serviceAccountName: {{ $.Release.Name }}-{{ $name }}
      automountServiceAccountToken: {{ has $name (list "deployer" "reaper") }}
      # After the drain a worker takes up to 10 s to hand back its jobs, and then closes its connections.
      # A gateway waits for its chats to end, and for their scorers.
      {{- $settings := $.Values.settings | default dict }}
      {{- $chats := add ($settings.chat_timeout | default 300) ($settings.reward_timeout | default 30) }}
      terminationGracePeriodSeconds: {{ add (max $own.drainTimeout ($isGateway | ternary $chats 0)) 30 }}
      {{- include "modelyard.podSpec" (list $ $own) | nindent 6 }}
      containers:
        - name: {{ $name }}
          {{- include "modelyard.container" (list $ ($isUploader | ternary "uploader" "slim")) | nindent 10 }}
          args: [serve, {{ $name }}]
          envFrom:
            - configMapRef: {name: {{ $.Release.Name }}-settings}
          env:
            - {name: MODELYARD_DRAIN_TIMEOUT, value: {{ int $own.drainTimeout | quote }}}
            {{- if $isGateway }}
            {{- include "modelyard.secretVariable" (list "MODELYARD_ADMIN_KEY" (include "modelyard.adminSecret" $) "admin-key") | nindent 12 }}
            {{- end }}
            {{- if has $name (list "gateway" "uploader" "evaluator") }}
            - name: MODELYARD_TOKEN_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "modelyard.tokenSecret" $ | quote }}, key: token-key, optional: true}
            {{- end }}
            {{- if $own.scratch }}
            - {name: MODELYARD_SCRATCH_DIR, value: /scratch}
            {{- end }}
            {{- with $secret := $.Values.s3.secret }}
            {{- range $key := list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            {{- include "modelyard.secretVariable" (list $key $secret $key) | nindent 12 }}
            {{- end }}
            {{- end }}
            {{- include "modelyard.natsVariables" $ | trim | nindent 12 }}
            {{- include "modelyard.items" $own.env | nindent 12 }}
          ports:
            - {name: health, containerPort: 8751}
            {{- if $isGateway }}
            - {name: http, containerPort: 8750}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            {{- /* The gateway's own route needs the store only for tokenizers that it lacks. */}}
            httpGet: {path: /readyz, port: {{ $isGateway | ternary "http" "health" }}}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- if $isGateway }}
          # Requests keep arriving until every proxy has heard that the pod is going.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          resources:
            {{- $gpus := empty $own.gpus | ternary dict (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) }}
            {{- merge $gpus ($own.resources | default dict) | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "modelyard.volumeMounts" $ | nindent 12 }}
            {{- if $own.scratch }}
            - {name: scratch, mountPath: /scratch}
            {{- end }}
            {{- include "modelyard.items" $own.volumeMounts | nindent 12 }}
      volumes:
        {{- include "modelyard.volumes" $ | nindent 8 }}
        {{- with $own.scratch }}
        - name: scratch
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- include "modelyard.items" $own.volumes | nindent 8 }}
{{- end }}
