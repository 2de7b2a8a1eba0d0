# Prometheus's rules. docs/runbook.md has an entry for each alert.
# The file lies in the chart, whose PrometheusRule is made from it. deploy/alerts.yml links to it.
groups:
  - name: nibble
    rules:
      # The chart's autoscaler follows this series.
      - record: nibble:requests:in_flight
        expr: nibble_requests_running + nibble_requests_waiting
      - record: nibble:busy_without_step:seconds
        expr: >-
          nibble_last_step_age_seconds
          * (nibble_requests_running + nibble_requests_waiting > bool 0)
      - record: nibble:errors:increase5m
        expr: sum without (outcome) (increase(nibble_requests_total{outcome="error"}[5m]))
      - record: nibble:queue_full:ratio5m
        expr: >-
          sum without (reason) (rate(nibble_refusals_total{reason="queue_full"}[5m]))
          / sum without (outcome) (rate(nibble_requests_total[5m]))
      - record: nibble:first_token:p95_5m
        expr: histogram_quantile(0.95, rate(nibble_time_to_first_token_seconds_bucket[5m]))
      - record: nibble:preemptions:ratio5m
        expr: rate(nibble_preemptions_total[5m]) / sum without (outcome) (rate(nibble_requests_total[5m]))

      # A fault ends the process, mostly before its errors are scraped. A target that service
      # discovery has dropped has no `up` at all.
      - alert: NibbleDown
        expr: absent(up{job=~".*nibble.*"}) or up{job=~".*nibble.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }} does not answer{{ else }}{{ or $labels.job "nibble" }}
            has no replica to scrape{{ end }}
      - alert: NibbleStalled
        expr: nibble:busy_without_step:seconds > 45
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has requests, but ends no step"}
      - alert: NibbleErrors
        expr: nibble:errors:increase5m > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} failed requests that it had accepted"}
      - alert: NibbleNonFiniteLogits
        expr: increase(nibble_non_finite_logits_total[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} computes logits that are not finite"}
      - alert: NibbleQueueFull
        expr: nibble:queue_full:ratio5m > 0.01
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} refuses over 1% of requests for lack of room"}
      - alert: NibbleOutOfDescriptors
        expr: increase(nibble_refused_connections_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} refuses gRPC connections"}
      - alert: NibbleLosingLogs
        expr: increase(nibble_dropped_log_lines_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} drops log lines"}
      - alert: NibbleBrokenAdapter
        expr: increase(nibble_refusals_total{reason="broken_adapter"}[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot load an adapter that callers ask for"}
      - alert: NibbleSlowFirstToken
        expr: nibble:first_token:p95_5m > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} takes over 5 s for 5% of first tokens"}
      - alert: NibblePreempting
        expr: nibble:preemptions:ratio5m > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} preempts over 5% of requests"}
