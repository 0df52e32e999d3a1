# Merged into each worker's Deployment.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  strategy: # needs no spare GPU; the other role's workers serve while a role has none
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      containers:
        - name: splitserve
          env:
            - {name: SPLITSERVE_ROUTER, value: "tcp://splitserve-routers:5555"}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
          startupProbe:
            exec: &heartbeat
              command: [sh, -c, "find /tmp/splitserve/heartbeat -newermt '10 seconds ago' | grep -q ."]
            initialDelaySeconds: 15 # the file outlives a container that crashed
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360 # half an hour to download and load
          livenessProbe:
            exec: *heartbeat
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
