# The latency limits are a starting point: set them to your own objective.
groups:
  - name: tasuki
    rules:
      - alert: TasukiNoGateway
        expr: absent(tasuki_open_requests)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No gateway can be scraped.
          remedy: Read the gateway's log. If it is running, check its metrics port and the network policy.

      - alert: TasukiNoDecodeWorker
        # A gateway that has never seen a worker has no model to report.
        expr: |
          max by (model) (tasuki_workers{role="decode"}) == 0
          or (absent(tasuki_workers) and on () tasuki_open_requests)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ or $labels.model \"The cluster\" }} has no decode worker, so nothing is answered."
          remedy: Read the decode workers' logs. They may still be loading, or have another Redis or secret.

      - alert: TasukiAnswersFailing
        expr: |
          sum by (model) (rate(tasuki_answers_total{finish="error"}[5m]))
          / sum by (model) (rate(tasuki_answers_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s answers end in an error."
          remedy: See errors by cause. `unavailable` is lost workers, and `internal` is in the logs.

      - alert: TasukiOverloaded
        expr: sum(rate(tasuki_refusals_total{cause="overloaded"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Requests keep getting a 429.
          remedy: Add prefill workers if their queue time is high, and otherwise decode workers.

      - alert: TasukiSlowFirstToken
        expr: histogram_quantile(0.99, sum by (model, le) (rate(tasuki_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}'s first token takes {{ $value | humanizeDuration }} at p99."
          remedy: See time per stage. For a long queue, add prefill workers.

      - alert: TasukiSlowStreams
        expr: histogram_quantile(0.99, sum by (model, le) (rate(tasuki_token_gap_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}'s tokens come {{ $value | humanizeDuration }} apart at p99."
          remedy: Check that prefill workers are up. Then add decode workers, or lower --max-num-seqs.

      - alert: TasukiKvCacheFull
        expr: avg by (model) (avg_over_time(tasuki_kv_usage_ratio{role="decode"}[2m])) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}'s decode workers use {{ $value | humanizePercentage }} of their cache."
          remedy: Add decode workers, or lower --max-model-len or --max-num-seqs.

      - alert: TasukiWorkerStalled
        expr: tasuki_running_requests{role="decode"} > 0 and rate(tasuki_steps_total[2m]) == 0
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has requests, and has run no step for minutes."
          remedy: See what it waits for in `tasuki status`, and restart it. Its streams will move.

      - alert: TasukiStreamsMoved
        expr: sum by (model) (increase(tasuki_migrations_total{cause="lost"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} lost a worker that had open streams."
          remedy: Look in its log for `wedged` or `crashed`, and in the host's for a lack of memory.

      - alert: TasukiFewerWorkers
        # Only a note, since a scaler does this too.
        expr: |
          max by (model, role) (tasuki_workers)
          < max by (model, role) (max_over_time(tasuki_workers[1h]))
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.model }} has fewer {{ $labels.role }} workers than in the last hour."
          remedy: Unless that was meant, read the log of the one that keeps restarting.

      - alert: TasukiWorkerRefused
        expr: max(tasuki_refused_workers) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The gateway refuses a worker.
          remedy: The reason is under `refused_workers` in /status. Give it the same model and options.

      - alert: TasukiLinkDegraded
        expr: sum by (model, transport) (tasuki_links{transport=~"grpc|down"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} of {{ $labels.model }}'s links are {{ $labels.transport }}."
          remedy: /status says why each faster transport was passed over.

      - alert: TasukiSlowTransfers
        # NIXL can fall back to TCP without saying so. Rare transfers are too small to judge by.
        expr: |
          sum by (model, transport) (rate(tasuki_transfer_bytes_total[5m]))
          / (sum by (model, transport) (rate(tasuki_transfer_seconds_total[5m])) > 0.05) < 1e9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.transport }} moves only {{ $value | humanize }}B a second."
          remedy: Run `tasuki doctor`. Check peer access and the PID namespace, or the RDMA fabric.

      - alert: TasukiTransfersFailing
        expr: sum by (model, transport) (rate(tasuki_transfer_failures_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Handoffs by {{ $labels.transport }} keep failing, so decode workers compute prompts.
          remedy: Read the decode workers' logs, and check the network between workers.

      - alert: TasukiRedisDown
        expr: min(tasuki_redis_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A gateway cannot reach Redis, so it finds no new workers and no cached prefixes.
          remedy: Restart Redis, or correct its address and password. It may come back empty.
