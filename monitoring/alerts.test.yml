rule_files: [alerts.yml]
tests:
  - name: a job that recovers from one fault alerts nobody
    interval: 1m
    input_series:
      - { series: 'ringkeeper_leader', values: 1x180 }
      - { series: 'ringkeeper_store_up', values: 1x180 }
      - { series: 'ringkeeper_job_state{job_name="chat",state="recovering"}', values: 0x160 1x15 0x3 }
      - { series: 'ringkeeper_restarts_total{job_name="chat",kind="node-lost"}', values: 0x160 1x19 }
      - { series: 'ringkeeper_useful_seconds_total{job_name="chat"}', values: 0+60x160 9600x15 9660+60x3 }
      - { series: 'ringkeeper_watched_seconds_total{job_name="chat"}', values: 0+60x180 }
      - { series: 'ringkeeper_checkpoint_age_seconds{job_name="chat"}', values: 0+60x180 }
      - { series: 'ringkeeper_gateway_tokens_total{job_name="chat"}', values: 0+600x180 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 3h, exp_samples: [] }

  - name: every rule can fire
    interval: 1m
    input_series:
      - { series: 'ringkeeper_leader', values: 0x180 }
      - { series: 'ringkeeper_store_up', values: 0x180 }
      - { series: 'ringkeeper_job_state{job_name="tune",state="failed"}', values: 1x180 }
      - { series: 'ringkeeper_job_state{job_name="train",state="waiting"}', values: 1x180 }
      - { series: 'ringkeeper_restarts_total{job_name="train",kind="node-lost"}', values: 0+1x180 }
      - { series: 'ringkeeper_useful_seconds_total{job_name="train"}', values: 0+30x180 }
      - { series: 'ringkeeper_watched_seconds_total{job_name="train"}', values: 0+60x180 }
      - { series: 'ringkeeper_checkpoint_age_seconds{job_name="train"}', values: 0+60x180 }
      - { series: 'ringkeeper_rank_lag_seconds{job_name="train",rank="1",node="n1"}', values: 45x180 }
      - { series: 'ringkeeper_node_state{node="n2",state="lost"}', values: 1x180 }
      - { series: 'ringkeeper_gateway_queued_requests{job_name="chat"}', values: 100x180 }
      - { series: 'ringkeeper_alerts_total{outcome="lost"}', values: 0+1x180 }
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 3h
        exp_samples: [{ labels: "{}", value: 11 }]
