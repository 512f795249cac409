{{- if not .Values.nats.url }}
{{- $nats := .Values.nats }}
{{- $own := include "modelyard.podValues" (list $ $nats.bundled) | fromJson }}
{{- $config := include "modelyard.natsConfig" . }}
{{- $secret := include "modelyard.natsSecret" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "modelyard.metadata" (list $ "nats") | nindent 2 }}
data:
  nats.conf: |
    {{- $config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "modelyard.metadata" (list $ "nats") | nindent 2 }}
spec:
  clusterIP: None
  # No server is ready before they have found each other.
  publishNotReadyAddresses: true
  selector:
    {{- include "modelyard.selector" (list $ "nats") | nindent 4 }}
  ports:
    # Named as plain TCP for service meshes, which otherwise wait for the client to speak first.
    - {name: client, port: 4222, appProtocol: tcp}
    - {name: cluster, port: 6222, appProtocol: tcp}
    - {name: monitor, port: 8222, appProtocol: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "modelyard.metadata" (list $ "nats") | nindent 2 }}
  annotations:
    modelyard.dev/servers: {{ quote $nats.replicas }}
spec:
  serviceName: {{ .Release.Name }}-nats
  replicas: {{ $nats.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "modelyard.selector" (list $ "nats") | nindent 6 }}
  template:
    metadata:
      {{- include "modelyard.podMetadata" (list $ "nats" $own $config) | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "modelyard.podSpec" (list $ $own) | nindent 6 }}
      topologySpreadConstraints:
        {{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ $key }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "modelyard.selector" (list $ "nats") | nindent 14 }}
        {{- end }}
      containers:
        - name: nats
          {{- include "modelyard.container" (list $ "nats") | nindent 10 }}
          args: [--config, /etc/nats/nats.conf]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- include "modelyard.secretVariable" (list "NATS_USER" $secret "user") | nindent 12 }}
            {{- include "modelyard.secretVariable" (list "NATS_PASSWORD" $secret "password") | nindent 12 }}
            # NATS parses a variable as configuration, and would take a leading digit for a number.
            - {name: QUOTED_USER, value: '"$(NATS_USER)"'}
            - {name: QUOTED_PASSWORD, value: '"$(NATS_PASSWORD)"'}
            {{- $routes := include "modelyard.natsServers" (list $ "nats://route:$(NATS_PASSWORD)@" 6222) }}
            - {name: ROUTES, value: {{ splitList "," $routes | toJson | quote }}}
            {{- include "modelyard.items" $own.env | nindent 12 }}
          ports:
            - {name: client, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          # The full check, so that an upgrade stops the next server only when this one has caught up.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 450
          readinessProbe:
            httpGet: {path: "/healthz?js-server-only=true", port: monitor}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            {{- $own.resources | default dict | toYaml | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: data, mountPath: /var/lib/nats}
            {{- if $nats.tls.secret }}
            - {name: tls, mountPath: /etc/nats-tls, readOnly: true}
            {{- end }}
            {{- include "modelyard.items" $own.volumeMounts | nindent 12 }}
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name }}-nats}
        {{- with $nats.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- include "modelyard.items" $own.volumes | nindent 8 }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $own.storage }}}
{{- if gt (int $nats.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "modelyard.metadata" (list $ "nats") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "modelyard.selector" (list $ "nats") | nindent 6 }}
{{- end }}
{{- end }}
