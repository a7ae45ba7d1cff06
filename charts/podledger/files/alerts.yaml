groups:
  - name: podledger
    rules:
      - alert: PodledgerPodsBlocked
        expr: max(podledger_oldest_blocked_seconds) > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Pods have waited minutes for podledger to release them.
          runbook: docs/monitoring.md#podledgerpodsblocked
      - alert: PodledgerRecordsFailing
        expr: sum(rate(podledger_errors_total{operation="record"}[3m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: podledger cannot write ledgers, so pods that have ended cannot be deleted.
          runbook: docs/monitoring.md#podledgerrecordsfailing
      - alert: PodledgerNoJanitor
        expr: (sum(podledger_leader) or vector(0)) < 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No podledger replica is the leader, so no pod is recorded or released.
          runbook: docs/monitoring.md#podledgernojanitor
      - alert: PodledgerCannotWatch
        expr: max by (resource) (podledger_watch_down_seconds) > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: podledger cannot list or watch {{ $labels.resource }}, so pods may stay unnoticed.
          runbook: docs/monitoring.md#podledgercannotwatch
      - alert: PodledgerResultsUnread
        expr: max(podledger_oldest_unread_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Flyte has not read the result of a finished pod for over an hour.
          runbook: docs/monitoring.md#podledgerresultsunread
      - alert: PodledgerWebhookMissed
        expr: sum(increase(podledger_adopted_pods_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Tracked pods keep being created without passing podledger's webhook.
          runbook: docs/monitoring.md#podledgerwebhookmissed
      - alert: PodledgerGuardNotMatching
        expr: sum(increase(podledger_unguarded_pods_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Flyte pods are created by an account that podledger's guard does not cover.
          runbook: docs/monitoring.md#podledgerguardnotmatching
      - alert: PodledgerCertificateExpiring
        expr: min(podledger_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: podledger's webhook certificate expires within a week.
          runbook: docs/monitoring.md#podledgercertificateexpiring
      - alert: PodledgerHistoryShort
        expr: min(min_over_time((podledger_ledger_history_seconds > 0)[1h:30s])) < 86400
        labels: {severity: warning}
        annotations:
          summary: podledger is short of room, and deletes the records of runs that are less than a day old.
          runbook: docs/monitoring.md#podledgerhistoryshort
