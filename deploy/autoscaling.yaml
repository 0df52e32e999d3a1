# The metrics come through prometheus-adapter.yaml. The targets are starting points for an 8B model on an H100.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: splitserve-prefill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: splitserve-prefill}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: splitserve_worker_pending_tokens
          selector:
            matchLabels: {role: prefill}
        target: {type: AverageValue, averageValue: "8192"} # two full steps of work a worker
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: splitserve-decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: splitserve-decode}
  minReplicas: 1
  maxReplicas: 16
  metrics: # whichever asks for more workers wins
    - type: External
      external:
        metric:
          name: splitserve_worker_running
          selector:
            matchLabels: {role: decode}
        target: {type: AverageValue, averageValue: "128"} # half of --max-num-seqs
    - type: External
      external:
        metric: # grows when the KV pools are full, however few requests run
          name: splitserve_worker_waiting
          selector:
            matchLabels: {role: decode}
        target: {type: AverageValue, averageValue: "4"}
