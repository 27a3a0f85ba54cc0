# promtool test rules deploy/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 30m
tests:
  - name: a healthy site with temporary nightly and weekend backlogs fires no alert
    interval: 30m
    input_series:
      - {series: 'up{job="fundusd"}', values: 1x150}
      - {series: fundusd_night_overdue_seconds, values: 0x48 0+1800x8 0x100}
      - {series: 'fundusd_photographs{state="waiting"}', values: 0x100 900 600 300 100 0x50}
      - {series: fundusd_queue_cases, values: 0+2x150}
      - {series: fundusd_urgent_wait_seconds, values: 0x100 0+1800x20 0x30}
      - {series: fundusd_urgent_wait_limit_seconds, values: 86400x150}
      - {series: fundusd_sight_threatening_overdue_seconds, values: 0x150}
      - {series: fundusd_unacknowledged_referrals, values: 0x150}
      - {series: fundusd_disk_size_bytes, values: 1000x150}
      - {series: fundusd_disk_free_bytes, values: 800 790 780 770x150}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[3d])", eval_time: 3d, exp_samples: []}

  - name: each failure condition fires its alert
    interval: 30m
    input_series:
      - {series: 'up{job="fundusd"}', values: 0x400}
      - {series: fundusd_night_overdue_seconds, values: 0+1800x400}
      - {series: 'fundusd_photographs{state="waiting"}', values: 0+1x400}
      - {series: fundusd_queue_cases, values: 60+1x400}
      - {series: fundusd_urgent_wait_seconds, values: 0+1800x400}
      - {series: fundusd_urgent_wait_limit_seconds, values: 86400x400}
      - {series: fundusd_sight_threatening_overdue_seconds, values: 0+1800x400}
      - {series: fundusd_unacknowledged_referrals, values: 1x400}
      - {series: 'fundusd_disk_size_bytes{instance="shrinking"}', values: 1000x400}
      - {series: 'fundusd_disk_free_bytes{instance="shrinking"}', values: 900-1x400}
      - {series: 'fundusd_disk_size_bytes{instance="full"}', values: 1000x400}
      - {series: 'fundusd_disk_free_bytes{instance="full"}', values: 50x400}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 8d
        exp_samples:
          - {labels: '{alertname="FundusdDown"}', value: 1}
          - {labels: '{alertname="FundusdMissedNight"}', value: 1}
          - {labels: '{alertname="FundusdBacklogGrowing"}', value: 1}
          - {labels: '{alertname="FundusdQueueGrowing"}', value: 1}
          - {labels: '{alertname="FundusdUrgentCaseWaiting"}', value: 1}
          - {labels: '{alertname="FundusdSightThreateningCaseOverdue"}', value: 1}
          - {labels: '{alertname="FundusdUrgentReferralUnacknowledged"}', value: 1}
          - {labels: '{alertname="FundusdDiskFilling"}', value: 2}
