# Every gateway reports the same gauges, so those take a max, and each one's own counters a sum.
# A rule with `above` compares with that setting, and is left out if it is not set.
- alert: ShoalDown
  expr: (max(shoal_workers{SCOPE,role="decode"}) or vector(0)) == 0
  for: 2m
  severity: critical
  summary: No gateway has a decode worker to send requests to
- alert: ShoalRequestsFailing
  expr: >-
    sum(rate(shoal_request_failure_total{SCOPE,reason=~"unavailable|deadline|internal"}[5m]))
    > 0.02 * sum(rate(shoal_request_success_total{SCOPE}[5m]))
  for: 5m
  severity: critical
  summary: Over 2% of requests fail
- alert: ShoalWorkersMissing
  expr: max by (role) (shoal_workers{SCOPE}) < max by (role) (shoal_workers_wanted{SCOPE})
  # Without autoscaling, a worker whose pod has gone is not wanted, so Helm's numbers count.
  fixed: max(shoal_workers{SCOPE,role="prefill"}) < PREFILL or max(shoal_workers{SCOPE,role="decode"}) < DECODE
  for: 20m
  severity: warning
  summary: Fewer workers answer than are wanted
- alert: ShoalOverloaded
  expr: >-
    sum(rate(shoal_request_failure_total{SCOPE,reason="overloaded"}[5m]))
    > 0.05 * sum(rate(shoal_request_success_total{SCOPE}[5m]))
  for: 10m
  severity: warning
  summary: Over 5% of requests are refused by a queue or a quota
- alert: ShoalSlowFirstToken
  expr: histogram_quantile(0.9, sum by (le) (rate(shoal_time_to_first_token_seconds_bucket{SCOPE}[5m])))
  above: ttft_target_s
  for: 10m
  severity: warning
  summary: Over a tenth of requests miss the target for the first token
- alert: ShoalSlowTokens
  expr: histogram_quantile(0.9, sum by (le) (rate(shoal_request_time_per_output_token_seconds_bucket{SCOPE}[5m])))
  above: tbt_target_s
  for: 10m
  severity: warning
  summary: Over a tenth of requests miss the target between tokens
- alert: ShoalPreempting
  expr: >-
    sum(rate(shoal_num_preemptions_total{SCOPE}[5m]))
    > 0.02 * sum(rate(shoal_request_success_total{SCOPE}[5m]))
  for: 10m
  severity: warning
  summary: Decode workers run out of cache, and over 2% of requests start again
- alert: ShoalHandoffsFailing
  expr: sum(rate(shoal_handoff_failures_total{SCOPE}[5m])) > 0
  for: 15m
  severity: warning
  summary: Blocks keep failing to reach decode workers
- alert: ShoalIndexDown
  expr: max(shoal_index_up{SCOPE}) == 0
  for: 5m
  severity: warning
  summary: Redis does not work, so requests miss prefixes that workers have cached
- alert: ShoalDefaultReplaced
  expr: max by (recipe) (shoal_audit_default_replaced{SCOPE}) == 1
  for: 1m
  severity: warning
  summary: The default recipe changed too many real answers, so a safer and slower one serves
