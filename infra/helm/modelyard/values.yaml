# docs/how-to/kubernetes.md is the manual. A Secret named here is in the release's namespace unless it says otherwise.

images:
  # Required: the two targets of infra/Dockerfile, as you pushed them.
  slim: ""
  uploader: ""
  # For the bundled NATS. 2.10 is the least, but at times leaves a server out of a new cluster.
  nats: nats:2.15.1-alpine
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# A Secret with the key `admin-key`. Unset: a key is generated, and kept over upgrades.
adminSecret: ""

s3:
  # Unset: AWS.
  endpoint: ""
  bucket: modelyard
  region: ""
  # auto, path or virtual.
  addressing: auto
  # With the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Unset: the role of the service account or the node.
  secret: ""

nats:
  # Your own servers, comma-separated and without credentials. Unset: the chart runs NATS.
  url: ""
  # Copies of each stream. Also the number of bundled servers, which cannot change after the install.
  replicas: 3
  # Credentials. Unset: none for your own NATS, and generated ones for the bundled.
  secret: ""
  # The keys in that Secret: `password` (user and password), `token` or `creds`. The bundled NATS takes `password`.
  auth: password
  tls:
    # With the key ca.crt, and for the bundled servers also tls.crt and tls.key.
    secret: ""
    # With the services' tls.crt and tls.key. The bundled servers then demand a certificate.
    clientSecret: ""
  # Where KEDA reads your own NATS's lag, such as http://nats-headless.nats.svc:8222, and in which account.
  monitorUrl: ""
  account: $G
  # Also takes the keys of `pods`.
  bundled:
    storage: 10Gi
    # Unset: the cluster's default.
    storageClass: ""
    resources:
      requests: {cpu: 100m, memory: 512Mi}

engines:
  # kubernetes (a Deployment and a Service) or kserve (an InferenceService).
  runtime: kubernetes
  # It must exist. Unset: the release's.
  namespace: ""
  # Your kinds of node, such as
  #   - {name: l4, memory: 22GiB, gpus: 4, node_selector: {nvidia.com/gpu.product: NVIDIA-L4}}
  hardware: []
  # Unset: the pinned vLLM image.
  image: ""
  # In the engines' namespace, with a read-only AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""
  # A volume source in which pods keep artifacts. Unset: they stream them from the store.
  cache: {}
  # An overlay on the pods' template.
  pod: {}
  # What may add replicas of a model: none, keda or kserve.
  autoscaler: none
  autoscaleMax: 4
  # 0: the autoscaler's default.
  autoscaleTarget: 0
  # Where KEDA reads the engines' metrics.
  prometheusUrl: ""

# Any other setting of docs/reference/settings.md, by its name in lower case. All services get the same.
settings:
  log_format: json

keda:
  # Scale each worker between its minReplicas and maxReplicas, in place of its `replicas`.
  enabled: false

# For every pod of the chart. A service takes the same keys: its maps are merged over these, and its lists appended.
pods:
  labels: {}
  annotations: {}
  serviceAccountAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  # On OpenShift, set both to null.
  securityContext:
    runAsUser: 2000
    fsGroup: 2000

# `drainTimeout` is the seconds that a stopping pod gives its work before it hands it back.
gateway:
  replicas: 1
  drainTimeout: 60
  resources:
    requests: {cpu: 250m, memory: 512Mi}

uploader:
  replicas: 1
  minReplicas: 0
  maxReplicas: 4
  drainTimeout: 600
  resources:
    requests: {cpu: "2", memory: 8Gi}
  # NVIDIA GPUs for each pod to quantize on.
  gpus: 0
  # A volume source for the shards in flight, such as an `ephemeral` volume. Unset: the node's disk.
  scratch: {}

deployer:
  replicas: 1
  minReplicas: 1
  maxReplicas: 2
  drainTimeout: 20
  resources:
    requests: {cpu: 100m, memory: 256Mi}

checker:
  replicas: 1
  minReplicas: 1
  maxReplicas: 4
  drainTimeout: 60
  resources:
    requests: {cpu: 100m, memory: 512Mi}

reaper:
  replicas: 1
  minReplicas: 1
  maxReplicas: 2
  drainTimeout: 20
  resources:
    requests: {cpu: 100m, memory: 256Mi}

arena:
  replicas: 1
  drainTimeout: 5
  resources:
    requests: {cpu: 100m, memory: 256Mi}

ingress:
  # Unset: no Ingress.
  host: ""
  className: ""
  annotations: {}
  tlsSecret: ""

# The lists are of NetworkPolicy peers.
networkPolicy:
  enabled: true
  # Who may reach the gateway. Unset: anyone.
  gatewayFrom: []
  # Who may reach the bundled NATS besides the services.
  natsFrom: []
  # Who may read its monitoring port, which has no authentication, when `keda.enabled`.
  kedaFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: keda}
  # Who may reach engines besides the gateway, the checker and the deployer: your Prometheus.
  enginesFrom: []
  # Who may read the services' metrics.
  metricsFrom: []
