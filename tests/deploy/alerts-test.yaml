# Unit tests for `promtool test rules`.
rule_files:
  - ../../deploy/helm/haversack/files/alerts.yaml

tests:
  - name: down when the last replica is, and still when the targets vanish
    interval: 1m
    input_series:
      - {series: 'up{job="haversack", instance="a"}', values: 1 0x29 stale}
      - {series: 'up{job="haversack", instance="b"}', values: 1x19 0x10 stale}
      - {series: 'up{job="other", instance="c"}', values: 1x60}
    alert_rule_test:
      - {alertname: HaversackDown, eval_time: 24m, exp_alerts: []}
      - alertname: HaversackDown
        eval_time: 26m
        exp_alerts: &down
          - exp_labels: {job: haversack, severity: warning}
            exp_annotations:
              summary: No Haversack replica answers
              description: Prometheus can reach no replica of haversack. Jobs solve in-process.
              runbook: docs/runbook.md#haversackdown
      - {alertname: HaversackDown, eval_time: 33m, exp_alerts: *down}

  - name: errors and refusals each have their own alert, and cancellations none
    interval: 1m
    input_series:
      - {series: 'grpc_server_handled_total{job="haversack", grpc_code="OK"}', values: 0+4x30}
      - {series: 'grpc_server_handled_total{job="haversack", grpc_code="Canceled"}', values: 0+3x30}
      - {series: 'grpc_server_handled_total{job="haversack", grpc_code="Internal"}', values: 0+1x30}
      - series: 'grpc_server_handled_total{job="haversack", grpc_code="Unavailable"}'
        values: 0+2x30
      - {series: 'grpc_server_handled_total{job="other", grpc_code="Internal"}', values: 0+9x30}
    alert_rule_test:
      - alertname: HaversackErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: haversack, grpc_code: Internal, severity: warning}
            exp_annotations:
              summary: Calls to Haversack fail
              description: 10% of calls end in Internal.
              runbook: docs/runbook.md#haversackerrors
      - alertname: HaversackRefusingWork
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: haversack, grpc_code: Unavailable, severity: warning}
            exp_annotations:
              summary: Haversack refuses work
              description: 20% of calls end in Unavailable.
              runbook: docs/runbook.md#haversackrefusingwork

  - name: a few bad calls on a quiet day, or a small share on a busy one, raise nothing
    interval: 1m
    input_series:
      - series: 'grpc_server_handled_total{job="haversack", grpc_code="OK"}'
        values: 0x30 0+100x30
      - series: 'grpc_server_handled_total{job="haversack", grpc_code="Internal"}'
        values: 0x10 2x19 2+1x30
      - series: 'grpc_server_handled_total{job="haversack", grpc_code="ResourceExhausted"}'
        values: 0x10 2x19 2+1x30
    alert_rule_test:
      - {alertname: HaversackErrors, eval_time: 20m, exp_alerts: []}
      - {alertname: HaversackErrors, eval_time: 60m, exp_alerts: []}
      - {alertname: HaversackRefusingWork, eval_time: 20m, exp_alerts: []}
      - {alertname: HaversackRefusingWork, eval_time: 60m, exp_alerts: []}

  - name: slow for many slow calls, and not for fast ones or a single slow one
    interval: 1m
    input_series:
      - series: 'grpc_server_handling_seconds_bucket{job="haversack", grpc_method="Many", le="25.0"}'
        values: 0+5x30
      - series: 'grpc_server_handling_seconds_bucket{job="haversack", grpc_method="Many", le="50.0"}'
        values: 0+5x30
      - series: 'grpc_server_handling_seconds_bucket{job="haversack", grpc_method="Many", le="+Inf"}'
        values: 0+10x30
      - series: 'grpc_server_handling_seconds_count{job="haversack", grpc_method="Many"}'
        values: 0+10x30
      - series: 'grpc_server_handling_seconds_bucket{job="haversack", grpc_method="Fast", le="25.0"}'
        values: 0+10x30
      - series: 'grpc_server_handling_seconds_bucket{job="haversack", grpc_method="Fast", le="+Inf"}'
        values: 0+10x30
      - series: 'grpc_server_handling_seconds_count{job="haversack", grpc_method="Fast"}'
        values: 0+10x30
      - series: 'grpc_server_handling_seconds_bucket{job="haversack", grpc_method="One", le="50.0"}'
        values: 0x30
      - series: 'grpc_server_handling_seconds_bucket{job="haversack", grpc_method="One", le="+Inf"}'
        values: 0x20 1x9
      - series: 'grpc_server_handling_seconds_count{job="haversack", grpc_method="One"}'
        values: 0x20 1x9
    alert_rule_test:
      - alertname: HaversackSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: haversack, grpc_method: Many, severity: warning}
            exp_annotations:
              summary: Jobs wait long for Haversack
              description: A tenth of Many calls take over 50s.
              runbook: docs/runbook.md#haversackslow

  - name: memory is nearly full when it stays so, and not for one large solve
    interval: 1m
    input_series:
      - {series: 'process_resident_memory_bytes{job="haversack", instance="a"}', values: 95x10}
      - series: 'process_resident_memory_bytes{job="haversack", instance="b"}'
        values: 85x7 95x2
      - {series: 'haversack_memory_limit_bytes{job="haversack", instance="a"}', values: 100x10}
      - {series: 'haversack_memory_limit_bytes{job="haversack", instance="b"}', values: 100x10}
    alert_rule_test:
      - alertname: HaversackMemoryNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: haversack, instance: a, severity: warning}
            exp_annotations:
              summary: A Haversack replica is near its memory limit
              description: a uses 95% of its limit.
              runbook: docs/runbook.md#haversackmemorynearlyfull

  - name: one rank over its limit is enough, for an hour
    interval: 1m
    input_series:
      - {series: 'haversack_jobs_over_limit_total{job="haversack"}', values: 0x5 1x80}
    alert_rule_test:
      - {alertname: HaversackJobOverLimit, eval_time: 4m, exp_alerts: []}
      - {alertname: HaversackJobOverLimit, eval_time: 80m, exp_alerts: []}
      - alertname: HaversackJobOverLimit
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: haversack, severity: warning}
            exp_annotations:
              summary: A training job holds more than its memory limit
              description: A rank has settled above its limit in the last hour.
              runbook: docs/runbook.md#haversackjoboverlimit
