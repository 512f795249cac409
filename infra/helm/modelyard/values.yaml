# docs/how-to/kubernetes.md is the manual. Secrets are in the release's namespace, unless a comment says otherwise.

images:
  # Required. The two images that you built from infra/Dockerfile and pushed.
  slim: ""
  uploader: ""
  # The image of the bundled NATS. The minimum is 2.10, but that version sometimes leaves a server out of a new cluster.
  nats: nats:2.15.1-alpine
  pullPolicy: IfNotPresent
  # The names of image pull Secrets. They do not apply to engine pods; use engines.pod for those.
  pullSecrets: []

# A Secret with the key `admin-key`. If unset, the chart generates an admin key and keeps it across upgrades.
# Add the key `token-key` to your Secret to encrypt stored Hub tokens. Without your own Secret, that is generated too.
adminSecret: ""

s3:
  # The URL of your S3 server. If unset, AWS S3 is used.
  endpoint: ""
  bucket: modelyard
  # If unset, the services find the bucket's region, and pass it on to the engines.
  region: ""
  # The addressing style: auto, path or virtual.
  addressing: auto
  # A Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. If unset, the services use the IAM role of
  # their service account or node. Either needs the rights of infra/s3/services-policy.json.
  secret: ""

nats:
  # The URLs of your own NATS servers, comma-separated and without credentials. If unset, the chart runs NATS.
  url: ""
  # The number of copies of each stream. It is also the number of bundled servers, which cannot change after the install.
  replicas: 3
  # A Secret with the credentials. If unset, none are sent to your own NATS, and the bundled NATS gets generated ones.
  secret: ""
  # The kind of credentials in that Secret: `password` (the keys user and password), `token` or `creds`.
  # The bundled NATS accepts only `password`.
  auth: password
  tls:
    # A Secret with the key ca.crt. For the bundled servers, it also needs tls.crt and tls.key.
    secret: ""
    # A Secret with the services' tls.crt and tls.key. If set, the bundled servers require a client certificate.
    clientSecret: ""
  # For KEDA with your own NATS: its monitoring URL, such as http://nats-headless.nats.svc:8222, and the NATS account.
  monitorUrl: ""
  account: $G
  # The bundled NATS. This section also accepts the keys of `pods`.
  bundled:
    storage: 10Gi
    # If unset, the cluster's default StorageClass is used.
    storageClass: ""
    resources:
      requests: {cpu: 100m, memory: 512Mi}

engines:
  # kubernetes (a Deployment and a Service) or kserve (an InferenceService).
  runtime: kubernetes
  # The namespace for engines, which must already exist. If unset, the release's namespace is used.
  namespace: ""
  # Your node types, for example:
  #   - {name: l4, memory: 22GiB, gpus: 4, price_per_hour: 0.8, node_selector: {nvidia.com/gpu.product: NVIDIA-L4}}
  # The price is for one GPU. For a node type without GPUs, it is for the whole of its `memory`.
  hardware: []
  # The image of engine pods. If unset, the vLLM image that this release pins is used.
  image: ""
  # A Secret in the engines' namespace, with a read-only AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. If unset, engines
  # use the IAM role of their service account or node. Either needs the rights of infra/s3/engines-policy.json.
  secret: ""
  # A volume source in which engine pods cache artifacts and what vLLM compiles. If unset, they stream the artifacts
  # from S3, and each new pod compiles. See docs/explanation/cold-starts.md.
  cache: {}
  # An overlay that is merged into the template of engine pods.
  pod: {}
  # The autoscaler that may add replicas of an engine: none, keda or kserve.
  autoscaler: none
  autoscaleMax: 4
  # The load per replica that the autoscaler aims for. 0 uses the default for that autoscaler.
  autoscaleTarget: 0
  # The Prometheus from which KEDA reads the engines' metrics.
  prometheusUrl: ""

# Any other setting from docs/reference/settings.md, with its name in lower case. All services get the same settings.
settings:
  log_format: json

keda:
  # If true, KEDA scales each worker service between its minReplicas and maxReplicas, and its `replicas` is ignored.
  enabled: false

# These apply to every pod of the chart. Each service accepts the same keys. A service's maps are merged over the maps
# here, and its lists are appended to the lists here.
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

# A pod that is stopping has `drainTimeout` seconds to finish its jobs. Then it returns them to the queue.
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
  # The number of NVIDIA GPUs that each pod gets for quantization.
  gpus: 0
  # A volume source for temporary files, such as an `ephemeral` volume. If unset, the node's disk is used.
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

evaluator:
  replicas: 1
  minReplicas: 0
  maxReplicas: 4
  # An evaluation stores its work as it goes, so another pod loses little by taking it over.
  drainTimeout: 20
  resources:
    requests: {cpu: 250m, memory: 512Mi}

ingress:
  # If unset, the chart creates no Ingress.
  host: ""
  className: ""
  annotations: {}
  tlsSecret: ""

# Each list here is a list of NetworkPolicy peers.
networkPolicy:
  enabled: true
  # Who may connect to the gateway. If empty, anyone may.
  gatewayFrom: []
  # Who may connect to the bundled NATS, besides the services.
  natsFrom: []
  # Who may read the monitoring port of NATS when `keda.enabled` is true. That port has no authentication.
  kedaFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: keda}
  # Who may connect to engines, besides the services that need to. Add your Prometheus here.
  enginesFrom: []
  # Who may read the services' metrics.
  metricsFrom: []
