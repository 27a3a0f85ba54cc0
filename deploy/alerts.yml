# Prometheus alert rules for a scrape job named "fundusd". alerts.test.yml shows when each fires.
groups:
  - name: fundusd
    rules:
      - alert: FundusdDown
        expr: up{job="fundusd"} == 0 or absent(up{job="fundusd"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: fundusd does not respond, or cannot read its database. Read `journalctl -u fundusd`.

      - alert: FundusdMissedNight
        expr: fundusd_night_overdue_seconds > 8 * 3600
        labels: {severity: critical}
        annotations:
          summary: A batch was due over 8 hours ago, and none has finished without an error. Run `fundusd summary`.

      # The minimum over a day, so that a batch in progress does not count as a backlog.
      - alert: FundusdBacklogGrowing
        expr: >
          min_over_time(fundusd_photographs{state="waiting"}[1d])
          > min_over_time(fundusd_photographs{state="waiting"}[1d] offset 1d)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: More photographs are waiting than yesterday. `fundusd status` lists the reasons.

      # The minimum over a week, so that cases queued at a weekend do not count as a backlog.
      - alert: FundusdQueueGrowing
        expr: >
          min_over_time(fundusd_queue_cases[7d]) > 50
          and min_over_time(fundusd_queue_cases[7d]) > min_over_time(fundusd_queue_cases[7d] offset 7d)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Cases are queued faster than they are read. Tell the lead clinician.

      - alert: FundusdUrgentCaseWaiting
        expr: fundusd_urgent_wait_seconds > fundusd_urgent_wait_limit_seconds
        labels: {severity: critical}
        annotations:
          summary: A case with signs of disease has waited longer than monitoring.urgent_hours. Tell a reviewer.

      - alert: FundusdSightThreateningCaseOverdue
        expr: fundusd_sight_threatening_overdue_seconds > 0
        labels: {severity: critical}
        annotations:
          summary: A case of suspected sight-threatening disease is past its review deadline. Tell a reviewer.

      - alert: FundusdUrgentReferralUnacknowledged
        expr: fundusd_unacknowledged_referrals > 0
        for: 4h
        labels: {severity: critical}
        annotations:
          summary: An urgent referral has not been acknowledged. Tell the lead clinician.

      - alert: FundusdDiskFilling
        expr: >
          fundusd_disk_free_bytes < 0.1 * fundusd_disk_size_bytes
          or predict_linear(fundusd_disk_free_bytes[7d], 14 * 86400) < 0 and fundusd_disk_free_bytes offset 2d
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The archive's disk has less than 10% free, or will be full in two weeks.
