# Run with `promtool test rules tests/alerts.yaml`. Each alert is quiet on a healthy series, then fires.
rule_files: [../charts/podledger/files/alerts.yaml]
evaluation_interval: 30s
tests:
  - name: PodledgerPodsBlocked
    interval: 1m
    input_series:
      - {series: 'podledger_oldest_blocked_seconds{pod="a"}', values: 1+0x9 200+60x20}
      - {series: 'podledger_oldest_blocked_seconds{pod="b"}', values: 0+0x30}
    promql_expr_test:
      - expr: &podsblocked count(ALERTS{alertname="PodledgerPodsBlocked", alertstate="firing"})
        eval_time: 12m
        exp_samples: []
      - {expr: *podsblocked, eval_time: 14m, exp_samples: [{labels: '{}', value: 1}]}
  - name: PodledgerRecordsFailing
    interval: 1m
    input_series:
      - {series: 'podledger_errors_total{operation="record"}', values: 0 0 1+0x8 2+5x20}
      - {series: 'podledger_errors_total{operation="event"}', values: 0+9x30}
    promql_expr_test:
      - expr: &recordsfailing count(ALERTS{alertname="PodledgerRecordsFailing", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - {expr: *recordsfailing, eval_time: 18m, exp_samples: [{labels: '{}', value: 1}]}
  - name: PodledgerNoJanitor
    interval: 1m
    input_series:
      - {series: 'podledger_leader{pod="a"}', values: 1+0x4 0+0x5 stale}
      - {series: 'podledger_leader{pod="b"}', values: 0+0x5 1+0x4 stale}
    promql_expr_test:
      - expr: &nojanitor count(ALERTS{alertname="PodledgerNoJanitor", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - {expr: *nojanitor, eval_time: 15m, exp_samples: [{labels: '{}', value: 1}]}
  - name: PodledgerCannotWatch
    interval: 1m
    input_series:
      - {series: 'podledger_watch_down_seconds{pod="a",resource="pods"}', values: 0 60 0+0x7 60+60x20}
      - {series: 'podledger_watch_down_seconds{pod="a",resource="nodes"}', values: 0+0x30}
    promql_expr_test:
      - expr: &cannotwatch count(ALERTS{alertname="PodledgerCannotWatch", alertstate="firing"})
        eval_time: 11m
        exp_samples: []
      - {expr: *cannotwatch, eval_time: 13m, exp_samples: [{labels: '{}', value: 1}]}
  - name: PodledgerResultsUnread
    interval: 1m
    input_series:
      - {series: 'podledger_oldest_unread_seconds{pod="a"}', values: 0+60x50 0+60x70}
      - {series: 'podledger_oldest_unread_seconds{pod="b"}', values: 0+0x121}
    promql_expr_test:
      - expr: &resultsunread count(ALERTS{alertname="PodledgerResultsUnread", alertstate="firing"})
        eval_time: 110m
        exp_samples: []
      - {expr: *resultsunread, eval_time: 120m, exp_samples: [{labels: '{}', value: 1}]}
  - name: PodledgerWebhookMissed
    interval: 1m
    input_series:
      - {series: 'podledger_adopted_pods_total', values: 0 500+0x29 501+3x30}
    promql_expr_test:
      - expr: &webhookmissed count(ALERTS{alertname="PodledgerWebhookMissed", alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - {expr: *webhookmissed, eval_time: 50m, exp_samples: [{labels: '{}', value: 1}]}
  - name: PodledgerGuardNotMatching
    interval: 1m
    input_series:
      - {series: 'podledger_unguarded_pods_total', values: 0+0x9 40+0x10}
    promql_expr_test:
      - expr: &guardnotmatching count(ALERTS{alertname="PodledgerGuardNotMatching", alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - {expr: *guardnotmatching, eval_time: 11m, exp_samples: [{labels: '{}', value: 1}]}
  - name: PodledgerCertificateExpiring
    interval: 1m
    input_series:
      - {series: 'podledger_certificate_expiry_timestamp_seconds{pod="a"}', values: 606000+0x40}
      - {series: 'podledger_certificate_expiry_timestamp_seconds{pod="starting"}', values: 0+0x40}
    promql_expr_test:
      - expr: &certificateexpiring count(ALERTS{alertname="PodledgerCertificateExpiring", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - {expr: *certificateexpiring, eval_time: 32m, exp_samples: [{labels: '{}', value: 1}]}
  - name: PodledgerHistoryShort
    interval: 1m
    input_series:
      - {series: 'podledger_ledger_history_seconds{pod="a"}', values: 604800+0x9 7200 604800+0x20}
      - {series: 'podledger_ledger_history_seconds{pod="b"}', values: 0+0x30}
    promql_expr_test:
      - expr: &historyshort count(ALERTS{alertname="PodledgerHistoryShort", alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - {expr: *historyshort, eval_time: 25m, exp_samples: [{labels: '{}', value: 1}]}
