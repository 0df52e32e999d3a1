# Only splitserve's own pods reach the routers' port for workers, and the workers' KV ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitserve-internal
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: splitserve}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: splitserve}
---
# Anyone reaches HTTP, which the API key guards.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitserve-http
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: splitserve, app.kubernetes.io/component: router}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: http}
