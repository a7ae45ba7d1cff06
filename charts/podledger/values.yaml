# A value that is null or left blank takes the default below. The exceptions are maps of Kubernetes' own fields, such
# as resources, which null empties, and image.repository, which needs a name.
# Durations are written like 90s, 10min, 1h30m, 7days or 1y, up to 100y. Sizes are written like 64Mi or 0.5Gi.

# protect: put a finalizer on each tracked pod, so that it stays until its ending is recorded.
# observe: only record endings. Nothing is added to pods, and podledger's finalizer is taken off any pod that has it.
mode: protect

# The namespaces to track. An empty list means all of them except kube-system and podledger's own.
# When a namespace leaves the list, podledger takes its finalizer off the pods there.
trackNamespaces: []

# info or debug. debug adds a line for each request, and for each change in what a pod is waiting for.
logLevel: info

image:
  # A released chart names its own image here. With the chart in the source tree, name the image that you built.
  repository: podledger
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:…, which is used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# These apply to Flyte 1 and Flyte 2 alike.
flyte:
  # Flyte removes its finalizer by writing back a cached copy of the pod, which can conflict or drop podledger's
  # finalizer. The guard is a webhook that applies only the removal, to the current pod.
  guard: true
  # The guard acts on writes by these ServiceAccounts: those of propeller and of Flyte 2's executor.
  # Each is NAME or NAMESPACE:NAME, and * matches anything.
  serviceAccounts: [flytepropeller, "*flyte-binary*"]
  # Track Flyte 1's ordinary tasks as well as its map subtasks.
  plainTasks: true
  # The longest that a deleted pod is kept for Flyte to save its result. On a node that is being drained, it is kept
  # for at most 10 minutes.
  holdCap: 24h

# Records are stored in etcd, in PodLedger objects. Each object is one page of a run's ledger.
ledger:
  # How long a run's records are kept, counted from its last record.
  retention: 7d
  # When all ledgers together pass this size, the oldest runs are deleted.
  maxSize: 64Mi
  # Store messages in records: exceptions, runs' errors, Events and termination messages. These can hold log lines.
  messages: true
  # The most records in one page, from 16 to 128.
  pageRecords: 64
  # How long a record waits so that it can be written together with others. The record of a pod that is being
  # deleted waits at most 50ms.
  batchDelay: 1s
  # How often podledger measures the ledgers and applies retention and maxSize.
  pruneInterval: 1m

webhook:
  # A private GKE cluster's control plane reaches webhooks only on ports 443 and 10250.
  port: 10250
  # To run the server outside the cluster, give its address as https://HOST:PORT. The chart then has no uninstall hook.
  url: ""

certificate:
  # The name of your own Secret with tls.crt, tls.key and ca.crt. Empty means that podledger makes its own certificate.
  secretName: ""
  # The lifetime of the certificates that podledger makes, 10s or more. It replaces one when a third of that is left.
  validity: 365d

rbac:
  # Add ValidatingAdmissionPolicies that limit what podledger's accounts can change in pods and in its own webhooks.
  confine: true

metrics:
  port: 8080
  # The ServiceMonitor and the alert rules need the Prometheus Operator. Give them the labels that it selects by.
  serviceMonitor: {enabled: false, labels: {}, interval: 30s}
  rules:
    enabled: false
    labels: {}
    # Each alert links to its runbook, at this address followed by /docs/monitoring.md. For example:
    # https://git.example.com/platform/podledger/blob/main. Empty means the docs of a released chart's version.
    # The chart from the source tree knows no address, so there the link is only a path.
    runbookBaseUrl: ""
  # A ConfigMap with a dashboard, for Grafana's sidecar to find by its labels.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

networkPolicy:
  # Allow traffic in only to the webhook and metrics ports, and out only to the API server's ports and to DNS.
  enabled: false
  # Who may call each port, as NetworkPolicy peers. Empty means anyone, because the control plane's addresses differ
  # from cluster to cluster.
  webhookFrom: []
  metricsFrom: []
  apiServerPorts: [443, 6443]

# Every replica serves the webhooks. One of them, the leader, also records and releases pods.
replicaCount: 2
# The memory limit is enough for 150,000 tracked pods. There is no CPU limit, because throttling the webhook would
# delay the creation of pods.
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 512Mi}
podDisruptionBudget:
  enabled: true
# Empty means that the chart makes a PriorityClass above all workloads, since ended pods wait while podledger is down.
priorityClassName: ""
# For EKS with a CNI whose pod addresses the control plane cannot reach. Also choose a webhook.port and a metrics.port
# that are free on the nodes.
hostNetwork: false
# Use "[::]" on an IPv6 cluster.
listenAddress: 0.0.0.0
nodeSelector: {}
tolerations: []
# Empty means that replicas prefer separate nodes, and nodes that are not spot capacity.
affinity: {}
topologySpreadConstraints: []
podLabels: {}
podAnnotations: {}
# These two meet the restricted Pod Security level.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
# The name of the chart's objects. Empty means the release's name, with "-podledger" added unless it has that word.
fullnameOverride: ""
