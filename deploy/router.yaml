apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve-router
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/component: router}
    spec:
      containers:
        - name: splitserve
          args: [router, --listen, "tcp://0.0.0.0:5555"]
          ports:
            - {name: http, containerPort: 8000}
            - {name: workers, containerPort: 5555}
          resources:
            requests: {cpu: "2", memory: 2Gi}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # SIGTERM closes the listener, so the Service must stop sending first
              exec:
                command: [sleep, "10"]
---
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: splitserve
spec:
  selector: {app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For workers: a name with each router's own address.
apiVersion: v1
kind: Service
metadata:
  name: splitserve-routers
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a router is not ready until a worker has joined it
  selector: {app.kubernetes.io/component: router}
  ports:
    - {name: workers, port: 5555, targetPort: workers}
