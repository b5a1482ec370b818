# Alerts for the workers of the scrape job "caravan". alerts_test.yml tests them.
groups:
  - name: caravan
    rules:
      - alert: CaravanWorkerDown
        expr: up{job="caravan"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not respond to scrapes."

      - alert: CaravanEngineStalled
        expr: caravan_active_requests > 0 and rate(caravan_steps_total[1m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has active requests but runs no steps. Restart it."

      - alert: CaravanRequestsFailing
        expr: |
          sum without (reason) (rate(caravan_finished_requests_total{reason="error"}[5m]))
            / sum without (reason) (rate(caravan_finished_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests on {{ $labels.instance }} fail."

      - alert: CaravanSlowFirstToken
        expr: histogram_quantile(0.95, rate(caravan_time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The p95 time to first token on {{ $labels.instance }} exceeds 10 s.
            `caravan stats` names the bottleneck.

      - alert: CaravanBatchFull
        expr: avg_over_time(caravan_waiting_sequences{reason="batch_full"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Requests on {{ $labels.instance }} wait for a batch slot.
            Raise --max-batch-size or add a worker.

      - alert: CaravanKvBlocksShort
        expr: |
          sum without (reason) (
            avg_over_time(caravan_waiting_sequences{reason=~"blocks_reserved|blocks_in_use"}[5m])
          ) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Requests on {{ $labels.instance }} wait for KV blocks.
            Raise --kv-cache-size, or use --scheduler-policy MAX_UTILIZATION.

      - alert: CaravanRecomputing
        expr: |
          rate(caravan_recomputed_tokens_total[5m]) / rate(caravan_computed_tokens_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the computed tokens on {{ $labels.instance }} are
            recomputed after pauses. Raise --kv-cache-size or --host-cache-size.
