# protect: keep each tracked pod until its ending is recorded.
# observe: only record. Nothing is added to pods, and our finalizer is taken off any that has it.
mode: protect

# Track only these namespaces. Empty means all but kube-system and podledger's own.
# The pods of a namespace that leaves this list are released.
trackNamespaces: []

# info, or debug, which adds a line for each request and each change of a pod's phase.
logLevel: info

image:
  # No image is published: build one from the Dockerfile, push it, and name it here.
  repository: podledger
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:…, used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# These apply to Flyte 1 and Flyte 2 alike.
flyte:
  # Rebase Flyte's finalizer writes onto the live pod, so that they cannot conflict or drop ours.
  guard: true
  # The accounts of propeller and of Flyte 2's executor, as NAME or NAMESPACE:NAME, where * matches anything.
  serviceAccounts: [flytepropeller, "*flyte-binary*"]
  # false leaves out Flyte 1's ordinary tasks, so that only its map subtasks are tracked.
  plainTasks: true
  # How long a deleted pod may wait for Flyte to save its result. On a node that is being drained, 10m at most.
  holdCap: 24h

ledger:
  # How long a run's records are kept after its last one.
  retention: 7d
  # The size of all ledgers past which the oldest runs are pruned.
  maxSize: 64Mi
  # Keep messages in records: exceptions, runs' errors, Events, and termination messages, which can hold log tails.
  messages: true
  # The most records in one PodLedger object, from 16 to 128.
  pageRecords: 64
  # How long a record waits for others to share its write. At most 50ms is used for a pod that is being deleted.
  batchDelay: 1s
  # How often ledgers are measured and pruned.
  pruneInterval: 1m

webhook:
  # Private GKE clusters reach webhooks only on 443 and 10250.
  port: 10250
  # https://HOST:PORT of a podledger that runs outside the cluster. There is then no uninstall hook.
  url: ""

certificate:
  # A Secret with tls.crt, tls.key and ca.crt to serve. Empty means that podledger makes and rotates its own.
  secretName: ""
  # The lifetime of podledger's own certificates. It rotates them when a third is left.
  validity: 365d

rbac:
  # Add a ValidatingAdmissionPolicy that limits what podledger's accounts can change in pods and in its webhooks.
  confine: true

metrics:
  port: 8080
  # These two need the Prometheus Operator. The labels are for its selectors.
  serviceMonitor: {enabled: false, labels: {}, interval: 30s}
  rules: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

networkPolicy:
  # Admit traffic only to the two ports, and allow it out only to the API server's ports.
  enabled: false
  # NetworkPolicy peers. Empty means anyone, since the control plane's addresses differ between clusters.
  webhookFrom: []
  metricsFrom: []
  apiServerPorts: [443, 6443]

# Every replica admits; one at a time runs the janitor.
replicaCount: 2
# The memory limit is sized for 150,000 tracked pods. There is no CPU limit: throttling would delay pod creation.
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 512Mi}
podDisruptionBudget:
  enabled: true
# Empty means a PriorityClass that the chart makes.
priorityClassName: ""
# For EKS with a CNI that the control plane cannot route to. It needs a free webhook.port and metrics.port on the nodes.
hostNetwork: false
# "[::]" on an IPv6 cluster.
listenAddress: 0.0.0.0
nodeSelector: {}
tolerations: []
# Empty means: prefer other nodes than the other replicas', and nodes that are not spot capacity.
affinity: {}
topologySpreadConstraints: []
podLabels: {}
podAnnotations: {}
# These meet the restricted Pod Security level.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
# The name of the chart's objects. Empty means the release's, with "-podledger" added unless it has that word.
fullnameOverride: ""
