# Panels, three to a row. Each series is a legend and its query.
- title: Requests
  unit: reqps
  series:
    "{{finished_reason}}": sum by (finished_reason) (rate(shoal_request_success_total{SCOPE}[2m]))
    "failed: {{reason}}": sum by (reason) (rate(shoal_request_failure_total{SCOPE}[2m]))
- title: Time to first token
  unit: s
  series:
    p50: histogram_quantile(0.5, sum by (le) (rate(shoal_time_to_first_token_seconds_bucket{SCOPE}[2m])))
    p90: histogram_quantile(0.9, sum by (le) (rate(shoal_time_to_first_token_seconds_bucket{SCOPE}[2m])))
- title: Time between tokens
  unit: s
  series:
    p50: histogram_quantile(0.5, sum by (le) (rate(shoal_inter_token_latency_seconds_bucket{SCOPE}[2m])))
    p99: histogram_quantile(0.99, sum by (le) (rate(shoal_inter_token_latency_seconds_bucket{SCOPE}[2m])))
- title: Before the first token, on average
  unit: s
  series:
    queue: sum(rate(shoal_request_queue_time_seconds_sum{SCOPE}[2m])) / sum(rate(shoal_time_to_first_token_seconds_count{SCOPE}[2m]))
    prefill: sum(rate(shoal_request_prefill_time_seconds_sum{SCOPE}[2m])) / sum(rate(shoal_time_to_first_token_seconds_count{SCOPE}[2m]))
    handoff: sum(rate(shoal_request_handoff_time_seconds_sum{SCOPE}[2m])) / sum(rate(shoal_time_to_first_token_seconds_count{SCOPE}[2m]))
- title: Pools busy
  unit: percentunit
  series:
    "{{role}}": max by (role) (rate(shoal_busy_seconds_total{SCOPE}[2m]) / rate(shoal_worker_seconds_total{SCOPE}[2m]))
- title: Requests waiting, by what they lack
  unit: short
  series:
    "{{cause}}": max by (cause) (rate(shoal_wait_seconds_total{SCOPE}[2m]))
- title: Workers
  unit: short
  series:
    "{{role}}": max by (role) (shoal_workers{SCOPE})
    "{{role}} wanted": max by (role) (shoal_workers_wanted{SCOPE})
- title: Prompt tokens a second, by recipe
  unit: short
  series:
    "{{recipe}}": sum by (recipe) (rate(shoal_prompt_tokens_total{SCOPE}[2m]))
- title: Output tokens a second, by gateway
  unit: short
  series:
    "{{pod}}": sum by (pod) (rate(shoal_generation_tokens_total{SCOPE}[2m]))
- title: Cache
  unit: percentunit
  series:
    prompt tokens found cached: sum(rate(shoal_prefix_cache_hits_total{SCOPE}[5m])) / sum(rate(shoal_prefix_cache_queries_total{SCOPE}[5m]))
    decode blocks pinned: max(shoal_kv_cache_usage_perc{SCOPE})
- title: Handoffs
  unit: Bps
  series:
    "{{transport}}": sum by (transport) (rate(shoal_handoff_bytes_total{SCOPE}[2m]))
- title: Attempts made again
  unit: reqps
  series:
    preempted: sum(rate(shoal_num_preemptions_total{SCOPE}[5m]))
    handoff failed: sum(rate(shoal_handoff_failures_total{SCOPE}[5m]))
    decode worker failed: sum(rate(shoal_decode_failures_total{SCOPE}[5m]))
- title: Audited answers with a flip
  unit: percentunit
  series:
    "{{recipe}}": max by (recipe) (increase(shoal_audit_flipped_answers_total{SCOPE}[1d]) / increase(shoal_audit_answers_total{SCOPE}[1d]))
    "{{recipe}}, at least": max by (recipe) (shoal_audit_flip_lower_bound{SCOPE})
- title: Drafted tokens accepted
  unit: percentunit
  series:
    accepted: max(rate(shoal_spec_decode_num_accepted_tokens_total{SCOPE}[5m]) / rate(shoal_spec_decode_num_draft_tokens_total{SCOPE}[5m]))
