# every-pod.yaml and every-worker.yaml hold the rest. autoscaling.yaml sets the counts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve-prefill
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prefill}
    spec:
      containers:
        - name: splitserve
          args: [worker, --role, prefill]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve-decode
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: decode}
    spec:
      containers:
        - name: splitserve
          args: [worker, --role, decode]
