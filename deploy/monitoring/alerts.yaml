# Each rule is a query and, last, its threshold. The latency thresholds suit a GPU; set them to what you promise.
groups:
  - name: shardline
    rules:
      - alert: ShardlineDown
        expr: (up and on (job, instance) max_over_time(shardline_kv_blocks[1h])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} served within the last hour and no longer answers. Its last log line says why."

      - alert: ShardlineStalled
        expr: >-
          sum by (job, instance) (tgi_batch_current_size)
          * (sum by (job, instance) (rate(tgi_batch_inference_count[2m])) == bool 0) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has running requests and finishes no step. Its shards restart at --step-timeout."

      - alert: ShardlineShardsRestart
        expr: sum by (job, instance) (increase(shardline_shard_restarts_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted its shards. Its log has the cause, which is often a lack of memory."

      - alert: ShardlineGenerationFails
        expr: >-
          sum by (job) (rate(tgi_request_failure{err=~"generation|incomplete"}[5m]))
          / sum by (job) (rate(tgi_request_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail after they were accepted."

      - alert: ShardlineOverloaded
        expr: >-
          sum by (job) (rate(tgi_request_failure{err="overloaded"}[5m]))
          / sum by (job) (rate(tgi_request_count[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get 429. Add replicas, or raise --max-concurrent-requests."

      - alert: ShardlineSlowFirstToken
        expr: histogram_quantile(0.9, sum by (job, le) (rate(shardline_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in ten waits more than {{ $value | humanizeDuration }} for its first token."

      - alert: ShardlineCacheTooSmall
        expr: >-
          sum by (job) (rate(shardline_preemptions_total[5m]))
          / sum by (job) (rate(tgi_request_count[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests are preempted and computed again for want of KV cache. Add memory, or lower --max-batch-size."
