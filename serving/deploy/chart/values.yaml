# A Hugging Face hub name, gs://bucket/my-model, or a folder such as /cache/my-model.
model: ""
# The hardware of one replica, such as v5e-8, v6e-16, v7x-8, h100-2 or cpu. slices.yaml has them all.
slice: ""
# How the slice is split; `jax-engine plan` recommends a way. Their product is the slice's devices,
# so one is enough. With neither, one copy of the model spans the slice.
dataParallelSize: null
tensorParallelSize: null
expertParallel: false
# Further flags of `jax-engine serve`, such as --max-model-len=8192.
args: []
replicas: 1 # Each takes a whole slice.

image:
  repository: jax-engine
  tag: "" # By default the chart's version and the target, as in 0.1.0-tpu.
  pullPolicy: IfNotPresent
imagePullSecrets: [] # Such as [{name: registry}].

# For each, name a Secret that exists, or give a value from which the chart makes one.
hubToken: {secretName: "", key: token, value: ""}
apiKey: {secretName: "", key: key, value: ""}
# The hosts of a replica know each other by this. With no Secret named, the chart makes a random one.
groupSecret: {secretName: "", key: secret}
# A Secret of type kubernetes.io/tls.
tls: {secretName: ""}

# With neither, downloads and compiled programs last as long as the pod.
cache:
  claimName: "" # Keeps both. It must be ReadWriteMany if there is more than one pod.
  # Mounted at /cache through GCS FUSE, for compiled programs and for models that you copy there.
  # The service account needs roles/storage.objectUser on it.
  bucket: ""

serviceAccount:
  name: "" # One that exists. Otherwise the chart makes one, with the release's name.
  annotations: {}

startupSeconds: 3600 # To download, load and compile.
drainSeconds: 60

metrics:
  podMonitoring: true # For Google's managed Prometheus.

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  queueDepth: 10 # The waiting sequences that each replica should have at most.

gateway:
  name: "" # A Gateway that exists. With a name, the chart routes both protocols through it.
  namespace: ""
  hostnames: []
  timeoutSeconds: 3600 # For a whole response. The load balancer's own 30 would cut streams off.

# With the name of an endpoint picker's Service, the chart makes an InferencePool of the leaders, and
# the gateway sends completions to it.
inferencePool: {endpointPicker: "", port: 9002, failureMode: FailOpen}

service:
  type: ClusterIP
  annotations: {}

placementPolicy: "" # The workload policy of a v7x node pool with several hosts.
nodeSelector: {}
tolerations: []
resources: {} # CPU and memory. The slice decides the chips.
env: []
podAnnotations: {}
priorityClassName: ""
extraVolumes: []
extraVolumeMounts: []
# These are merged over the chart's own: user 10001, with no capabilities and no escalation.
podSecurityContext: {}
securityContext: {}
