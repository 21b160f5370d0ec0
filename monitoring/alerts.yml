# Prometheus alert rules. Test a change with: promtool test rules monitoring/alerts.test.yml
groups:
  - name: ringkeeper
    rules:
      - alert: RingkeeperNoLeader
        expr: absent(ringkeeper_leader == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No controller leads, so no job can recover.

      - alert: RingkeeperStoreDown
        expr: ringkeeper_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The store takes no commits, so nothing can be started.

      - alert: RingkeeperJobFailed
        expr: ringkeeper_job_state{state="failed"} == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job_name }} has failed. See `supervisor incidents`."

      # Loading a large model can take a quarter of an hour.
      - alert: RingkeeperJobNotRunning
        expr: sum without (state) (ringkeeper_job_state{state=~"recovering|waiting"}) == 1
        for: 20m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job_name }} has not run for 20 minutes."

      - alert: RingkeeperRestartsOften
        expr: sum without (kind) (increase(ringkeeper_restarts_total[1h])) > 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} has restarted more than 3 times in an hour."

      - alert: RingkeeperLittleUsefulTime
        expr: increase(ringkeeper_useful_seconds_total[6h]) / (increase(ringkeeper_watched_seconds_total[6h]) > 3600) < 0.9
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} has lost over a tenth of its time to faults."

      # A server saves its weights only once.
      - alert: RingkeeperCheckpointOld
        expr: ringkeeper_checkpoint_age_seconds > 2 * 3600 unless on (instance, job_name) ringkeeper_gateway_tokens_total
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} has saved nothing for 2 hours."

      - alert: RingkeeperRankLate
        expr: ringkeeper_rank_lag_seconds > 30
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} is waiting for rank {{ $labels.rank }} on {{ $labels.node }}."

      - alert: RingkeeperNodeUnfit
        expr: ringkeeper_node_state{state=~"lost|quarantined|unreachable"} == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} is {{ $labels.state }}."

      - alert: RingkeeperGatewayQueueLong
        expr: ringkeeper_gateway_queued_requests > 32
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Requests to {{ $labels.job_name }} are queueing."

      - alert: RingkeeperAlertsLost
        expr: increase(ringkeeper_alerts_total{outcome="lost"}[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: A target in monitoring.toml is not taking alerts. Try `supervisor alerts --test`.
