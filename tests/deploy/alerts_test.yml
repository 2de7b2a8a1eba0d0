# For `promtool test rules`. In each case the instance "bad" must fire, and "good" must not.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 30s

tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad",job="nibble"}', values: 1 0x5}
      - {series: 'up{instance="good",job="nibble"}', values: 1x6}
    alert_rule_test:
      - alertname: NibbleDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, job: nibble, severity: critical}
            exp_annotations: {summary: "bad does not answer"}

  - name: every target vanishes, and then one comes back
    interval: 1m
    input_series:
      - {series: 'up{instance="first",job="nibble"}', values: 1 1 stale}
      - {series: 'up{instance="second",job="nibble"}', values: 1x4 stale _x3 1x2}
      - {series: 'up{instance="other",job="node"}', values: 1x12}
    alert_rule_test:
      - {alertname: NibbleDown, eval_time: 4m, exp_alerts: []}
      - {alertname: NibbleDown, eval_time: 5m30s, exp_alerts: []}
      - alertname: NibbleDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "nibble has no replica to scrape"}
      - {alertname: NibbleDown, eval_time: 10m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'nibble_requests_running{instance="busy"}', values: 30x2}
      - {series: 'nibble_requests_waiting{instance="busy"}', values: 0x2}
      - {series: 'nibble_requests_running{instance="full"}', values: 256x2}
      - {series: 'nibble_requests_waiting{instance="full"}', values: 44x2}
    promql_expr_test:
      - expr: nibble:requests:in_flight
        eval_time: 1m
        exp_samples:
          - {labels: 'nibble:requests:in_flight{instance="busy"}', value: 30}
          - {labels: 'nibble:requests:in_flight{instance="full"}', value: 300}

  - interval: 1m
    input_series:
      - {series: 'nibble_last_step_age_seconds{instance="bad"}', values: 0+60x5}
      - {series: 'nibble_requests_running{instance="bad"}', values: 2x5}
      - {series: 'nibble_requests_waiting{instance="bad"}', values: 0x5}
      - {series: 'nibble_last_step_age_seconds{instance="good"}', values: 0+60x5}
      - {series: 'nibble_requests_running{instance="good"}', values: 0x5}
      - {series: 'nibble_requests_waiting{instance="good"}', values: 0x5}
    alert_rule_test:
      - alertname: NibbleStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "bad has requests, but ends no step"}

  - interval: 1m
    input_series:
      - {series: 'nibble_requests_total{instance="bad",outcome="error"}', values: 0 0 3x4}
      - {series: 'nibble_requests_total{instance="good",outcome="error"}', values: 3x6}
      - {series: 'nibble_requests_total{instance="good",outcome="ok"}', values: 0+9x6}
    alert_rule_test:
      - alertname: NibbleErrors
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "bad failed requests that it had accepted"}

  - interval: 1m
    input_series:
      - {series: 'nibble_non_finite_logits_total{instance="bad"}', values: 0 0 3x4}
      - {series: 'nibble_non_finite_logits_total{instance="good"}', values: 3x6}
    alert_rule_test:
      - alertname: NibbleNonFiniteLogits
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "bad computes logits that are not finite"}

  - interval: 1m
    input_series:
      - {series: 'nibble_refusals_total{instance="bad",reason="queue_full"}', values: 0+50x12}
      - {series: 'nibble_requests_total{instance="bad",outcome="ok"}', values: 0+1000x12}
      - {series: 'nibble_refusals_total{instance="good",reason="queue_full"}', values: 0+1x12}
      - {series: 'nibble_requests_total{instance="good",outcome="ok"}', values: 0+1000x12}
    alert_rule_test:
      - alertname: NibbleQueueFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad refuses over 1% of requests for lack of room"}

  - interval: 1m
    input_series:
      - {series: 'nibble_refused_connections_total{instance="bad"}', values: 0 0 3x4}
      - {series: 'nibble_refused_connections_total{instance="good"}', values: 3x6}
    alert_rule_test:
      - alertname: NibbleOutOfDescriptors
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad refuses gRPC connections"}

  - interval: 1m
    input_series:
      - {series: 'nibble_dropped_log_lines_total{instance="bad"}', values: 0 0 3x4}
      - {series: 'nibble_dropped_log_lines_total{instance="good"}', values: 3x6}
    alert_rule_test:
      - alertname: NibbleLosingLogs
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad drops log lines"}

  - interval: 1m
    input_series:
      - {series: 'nibble_refusals_total{instance="bad",reason="broken_adapter"}', values: 0 0 3x4}
      - {series: 'nibble_refusals_total{instance="good",reason="broken_adapter"}', values: 3x6}
      - {series: 'nibble_refusals_total{instance="good",reason="unknown_model"}', values: 0 0 3x4}
    alert_rule_test:
      - alertname: NibbleBrokenAdapter
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, reason: broken_adapter, severity: warning}
            exp_annotations: {summary: "bad cannot load an adapter that callers ask for"}

  - interval: 1m
    input_series:
      - {series: 'nibble_time_to_first_token_seconds_bucket{instance="bad",le="5"}', values: 0+80x20}
      - {series: 'nibble_time_to_first_token_seconds_bucket{instance="bad",le="10"}', values: 0+100x20}
      - {series: 'nibble_time_to_first_token_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x20}
      - {series: 'nibble_time_to_first_token_seconds_bucket{instance="good",le="5"}', values: 0+99x20}
      - {series: 'nibble_time_to_first_token_seconds_bucket{instance="good",le="10"}', values: 0+100x20}
      - {series: 'nibble_time_to_first_token_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: NibbleSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad takes over 5 s for 5% of first tokens"}

  - interval: 1m
    input_series:
      - {series: 'nibble_preemptions_total{instance="bad"}', values: 0+10x20}
      - {series: 'nibble_requests_total{instance="bad",outcome="ok"}', values: 0+100x20}
      - {series: 'nibble_preemptions_total{instance="good"}', values: 0+1x20}
      - {series: 'nibble_requests_total{instance="good",outcome="ok"}', values: 0+100x20}
    alert_rule_test:
      - alertname: NibblePreempting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad preempts over 5% of requests"}
