# Compose loads this file as it is. The chart narrows each job="haversack" to its own release.
#
# All are warnings, because a job that gets no plan from the service computes the same plan itself.
# Calls come in bursts, when jobs compile. So the rules look at 15 minutes, and ask for a count as
# well as a share: on a quiet day one bad call is all the traffic.
groups:
  - name: haversack
    rules:
      - alert: HaversackDown
        expr: |
          max by (job, namespace) (up{job="haversack"}) == 0
          or absent(up{job="haversack"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No Haversack replica answers
          description: Prometheus can reach no replica of {{ $labels.job }}. Jobs solve in-process.
          runbook: docs/runbook.md#haversackdown

      - alert: HaversackErrors
        expr: |
          (
            sum by (job, namespace, grpc_code) (increase(grpc_server_handled_total{
              job="haversack", grpc_code!~"OK|Canceled|Unavailable|ResourceExhausted"
            }[15m])) >= 5
          )
          / on (job, namespace) group_left ()
          sum by (job, namespace) (increase(grpc_server_handled_total{job="haversack"}[15m]))
          > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Calls to Haversack fail
          description: "{{ $value | humanizePercentage }} of calls end in {{ $labels.grpc_code }}."
          runbook: docs/runbook.md#haversackerrors

      - alert: HaversackSlow
        expr: |
          histogram_quantile(0.9, sum by (job, namespace, grpc_method, le) (
            rate(grpc_server_handling_seconds_bucket{job="haversack"}[15m])
          )) > 25
          and sum by (job, namespace, grpc_method) (
            increase(grpc_server_handling_seconds_count{job="haversack"}[15m])
          ) >= 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Jobs wait long for Haversack
          description: >-
            A tenth of {{ $labels.grpc_method }} calls take over {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#haversackslow

      - alert: HaversackMemoryNearlyFull
        expr: |
          process_resident_memory_bytes{job="haversack"}
          / haversack_memory_limit_bytes{job="haversack"}
          > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A Haversack replica is near its memory limit
          description: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its limit."
          runbook: docs/runbook.md#haversackmemorynearlyfull

      - alert: HaversackRefusingWork
        expr: |
          (
            sum by (job, namespace, grpc_code) (increase(grpc_server_handled_total{
              job="haversack", grpc_code=~"Unavailable|ResourceExhausted"
            }[15m])) >= 5
          )
          / on (job, namespace) group_left ()
          sum by (job, namespace) (increase(grpc_server_handled_total{job="haversack"}[15m]))
          > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Haversack refuses work
          description: "{{ $value | humanizePercentage }} of calls end in {{ $labels.grpc_code }}."
          runbook: docs/runbook.md#haversackrefusingwork

      - alert: HaversackJobOverLimit
        expr: |
          sum by (job, namespace) (increase(haversack_jobs_over_limit_total{job="haversack"}[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: A training job holds more than its memory limit
          description: A rank has settled above its limit in the last hour.
          runbook: docs/runbook.md#haversackjoboverlimit
