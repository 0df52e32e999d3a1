# Values for prometheus-adapter's Helm chart, which serve the metrics that autoscaling.yaml reads.
rules:
  external:
    - seriesQuery: '{__name__=~"splitserve_worker_(pending_tokens|running|waiting)"}'
      resources:
        overrides:
          namespace: {resource: namespace}
      # Every router reports every worker, so each is counted once.
      metricsQuery: sum by (role) (max by (role, worker) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m])))
