# How templates/_values.tpl reads each value. This is not a place to configure podledger: use values.yaml.
#
# `kind` names the reader. `default` stands in for a value that is null or missing, since Helm hides the chart's own
# default from templates in both cases. `wants` and `example` make up the refusal, and the example is the default
# unless one is given. `optional` allows an empty string. Tests keep this file in step with values.yaml.

mode: {kind: choice, of: [protect, observe], default: protect, wants: protect or observe}
trackNamespaces:
  kind: list
  item: {kind: name, pattern: "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"}
  optional: true
  default: []
  wants: a list of namespaces, or an empty list for all of them
  example: [ingest-dev, ingest-prod]
logLevel: {kind: choice, of: [info, debug], default: info, wants: info or debug}

image: &group {kind: map, default: {}, wants: a map of settings, example: {pullPolicy: IfNotPresent}}
# There is no default here, because a released chart's differs from the source's.
image.repository:
  kind: text
  pattern: '(([A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*'
  wants: an image's name without its tag
  example: registry.example.com/podledger
image.tag:
  kind: text
  pattern: '\w[\w.-]{0,127}(@sha256:[0-9a-f]{64})?'
  optional: true
  default: ""
  wants: an image's tag, in quotes if it looks like a number
  example: "1.10"
image.digest:
  kind: name
  pattern: "sha256:[0-9a-f]{64}"
  optional: true
  default: ""
  wants: sha256, a colon and 64 hexadecimal digits
  example: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
image.pullPolicy: {kind: choice, of: [Always, IfNotPresent, Never], default: IfNotPresent, wants: "Always, IfNotPresent or Never"}
imagePullSecrets: &maps {kind: maps, default: [], wants: a list of maps, example: [{name: registry-login}]}

flyte: {<<: *group, example: {guard: true}}
flyte.guard: &enabled {kind: switch, default: true, wants: true or false}
flyte.serviceAccounts:
  kind: list
  item: {kind: name, pattern: "(system:serviceaccount:)?([a-z0-9*.-]+[:/])?[a-z0-9*.-]+"}
  default: [flytepropeller, "*flyte-binary*"]
  wants: a list of one or more accounts, each NAME or NAMESPACE:NAME
flyte.plainTasks: *enabled
flyte.holdCap: &duration {kind: duration, leastMs: 1, default: 24h, wants: "a duration with its unit, above zero and at most 100y"}

ledger: {<<: *group, example: {retention: 7d}}
ledger.retention: {<<: *duration, default: 7d}
ledger.maxSize: {kind: size, default: 64Mi, wants: "a size with its unit, from 1Ki to 1000Ti"}
ledger.messages: *enabled
ledger.pageRecords: {kind: number, least: 16, most: 128, default: 64, wants: a whole number from 16 to 128}
ledger.batchDelay: {<<: *duration, default: 1s}
ledger.pruneInterval: {<<: *duration, default: 1m}

webhook: {<<: *group, example: {port: 10250}}
webhook.port: &port {kind: number, least: 1024, most: 65535, default: 10250, wants: a port from 1024 to 65535}
webhook.url:
  kind: url
  pattern: 'https://([A-Za-z0-9][\w.-]*|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[^\s?#]*)?'
  optional: true
  default: ""
  wants: an https address with no query
  example: https://192.0.2.10:9443

certificate: {<<: *group, example: {validity: 365d}}
certificate.secretName: &name
  kind: name
  pattern: "[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
  optional: true
  default: ""
  wants: a Kubernetes name of letters, digits, dots and dashes
  example: podledger-cert
certificate.validity: {kind: duration, leastMs: 10000, default: 365d, wants: "a duration with its unit, from 10s to 100y"}

rbac: {<<: *group, example: {confine: true}}
rbac.confine: *enabled

metrics: {<<: *group, example: {port: 8080}}
metrics.port: {<<: *port, default: 8080}
metrics.serviceMonitor: &feature {<<: *group, example: {enabled: true}}
metrics.serviceMonitor.enabled: &disabled {<<: *enabled, default: false}
metrics.serviceMonitor.labels: &strings {kind: strings, default: {}, wants: a map of strings, example: {team: platform}}
metrics.serviceMonitor.interval: {<<: *duration, optional: true, default: 30s}
metrics.rules: *feature
metrics.rules.enabled: *disabled
metrics.rules.labels: *strings
metrics.rules.runbookBaseUrl:
  kind: url
  pattern: 'https?://[^\s/?#{}][^\s#{}]*'
  optional: true
  default: ""
  wants: the web address under which docs/monitoring.md is found
  example: https://git.example.com/platform/podledger/blob/main
metrics.dashboard: *feature
metrics.dashboard.enabled: *disabled
metrics.dashboard.labels: *strings

networkPolicy: *feature
networkPolicy.enabled: *disabled
networkPolicy.webhookFrom: &peers {<<: *maps, example: [{ipBlock: {cidr: 192.0.2.0/24}}]}
networkPolicy.metricsFrom: *peers
networkPolicy.apiServerPorts:
  kind: list
  item: {kind: number, least: 1, most: 65535}
  default: [443, 6443]
  wants: a list of one or more ports

replicaCount: {kind: number, least: 0, most: 1000, default: 2, wants: a whole number from 0 to 1000}
resources: &map {kind: map, default: {}, wants: a map, example: {limits: {memory: 512Mi}}}
podDisruptionBudget: *feature
podDisruptionBudget.enabled: *enabled
priorityClassName: {<<: *name, example: platform-critical}
hostNetwork: *disabled
listenAddress: {kind: choice, of: [0.0.0.0, "[::]"], default: 0.0.0.0, wants: '0.0.0.0, or "[::]" in quotes'}
nodeSelector: *strings
tolerations: {<<: *maps, example: [{key: dedicated, operator: Exists}]}
affinity: {<<: *map, example: {nodeAffinity: {}}}
topologySpreadConstraints:
  <<: *maps
  example: [{maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}]
podLabels: *strings
podAnnotations: *strings
podSecurityContext: {<<: *map, example: {runAsNonRoot: true}}
securityContext: {<<: *map, example: {readOnlyRootFilesystem: true}}
fullnameOverride:
  <<: *name
  pattern: "[a-z]([a-z0-9-]*[a-z0-9])?"
  wants: a name of letters, digits and dashes that starts with a letter
  example: podledger
