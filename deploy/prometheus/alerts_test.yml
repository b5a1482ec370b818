# promtool test rules deploy/prometheus/alerts_test.yml
# In each test the worker "faulty" must fire the alert. The other workers are negative cases.
rule_files:
  - alerts.yml

tests:
  - interval: 15s
    input_series:
      - {series: 'up{job="caravan", instance="faulty"}', values: 0x20}
      - {series: 'up{job="caravan", instance="restarted"}', values: 1x9 0 0 0 1x7}
      - {series: 'up{job="other", instance="other"}', values: 0x20}
    alert_rule_test:
      - alertname: CaravanWorkerDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: caravan, instance: faulty, severity: critical}
            exp_annotations: {summary: faulty does not respond to scrapes.}

  - interval: 15s
    input_series:
      - {series: 'caravan_active_requests{instance="faulty"}', values: 3x20}
      - {series: 'caravan_steps_total{instance="faulty"}', values: 70x20}
      - {series: 'caravan_active_requests{instance="idle"}', values: 0x20}
      - {series: 'caravan_steps_total{instance="idle"}', values: 70x20}
      - {series: 'caravan_active_requests{instance="slow"}', values: 3x20}
      - {series: 'caravan_steps_total{instance="slow"}', values: 0+1x20}
    alert_rule_test:
      - alertname: CaravanEngineStalled
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: critical}
            exp_annotations: {summary: faulty has active requests but runs no steps. Restart it.}

  - interval: 1m
    input_series:
      - {series: 'caravan_finished_requests_total{instance="faulty", reason="error"}', values: 0+5x20}
      - {series: 'caravan_finished_requests_total{instance="faulty", reason="stop"}', values: 0+95x20}
      - {series: 'caravan_finished_requests_total{instance="ok", reason="error"}', values: 0+1x20}
      - {series: 'caravan_finished_requests_total{instance="ok", reason="cancelled"}', values: 0+200x20}
    alert_rule_test:
      - alertname: CaravanRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: critical}
            exp_annotations: {summary: 5% of requests on faulty fail.}

  - interval: 1m
    input_series:
      - {series: 'caravan_time_to_first_token_seconds_bucket{instance="faulty", le="10"}', values: 0+90x20}
      - {series: 'caravan_time_to_first_token_seconds_bucket{instance="faulty", le="30"}', values: 0+100x20}
      - {series: 'caravan_time_to_first_token_seconds_bucket{instance="faulty", le="+Inf"}', values: 0+100x20}
      - {series: 'caravan_time_to_first_token_seconds_bucket{instance="ok", le="10"}', values: 0+97x20}
      - {series: 'caravan_time_to_first_token_seconds_bucket{instance="ok", le="30"}', values: 0+100x20}
      - {series: 'caravan_time_to_first_token_seconds_bucket{instance="ok", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: CaravanSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations:
              summary: >-
                The p95 time to first token on faulty exceeds 10 s.
                `caravan stats` names the bottleneck.

  - interval: 1m
    input_series:
      - {series: 'caravan_waiting_sequences{instance="faulty", reason="batch_full"}', values: 8x20}
      - {series: 'caravan_waiting_sequences{instance="burst", reason="batch_full"}', values: 0x12 50 50 0x6}
      - {series: 'caravan_waiting_sequences{instance="other", reason="token_budget"}', values: 8x20}
    alert_rule_test:
      - alertname: CaravanBatchFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: faulty, reason: batch_full, severity: warning}
            exp_annotations:
              summary: >-
                Requests on faulty wait for a batch slot. Raise --max-batch-size or add a worker.

  - interval: 1m
    input_series:
      - {series: 'caravan_waiting_sequences{instance="faulty", reason="blocks_reserved"}', values: 1x20}
      - {series: 'caravan_waiting_sequences{instance="faulty", reason="blocks_in_use"}', values: 1x20}
      - {series: 'caravan_waiting_sequences{instance="other", reason="batch_full"}', values: 8x20}
    alert_rule_test:
      - alertname: CaravanKvBlocksShort
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations:
              summary: >-
                Requests on faulty wait for KV blocks.
                Raise --kv-cache-size, or use --scheduler-policy MAX_UTILIZATION.

  - interval: 1m
    input_series:
      - {series: 'caravan_recomputed_tokens_total{instance="faulty"}', values: 0+400x20}
      - {series: 'caravan_computed_tokens_total{instance="faulty"}', values: 0+1000x20}
      - {series: 'caravan_recomputed_tokens_total{instance="ok"}', values: 0+50x20}
      - {series: 'caravan_computed_tokens_total{instance="ok"}', values: 0+1000x20}
    alert_rule_test:
      - alertname: CaravanRecomputing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations:
              summary: >-
                40% of the computed tokens on faulty are recomputed after pauses.
                Raise --kv-cache-size or --host-cache-size.
