# kubectl apply -k deploy. docs/deployment.md says how to make the image and secrets.env first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - router.yaml
  - workers.yaml
  - network-policy.yaml
  - autoscaling.yaml

labels:
  - pairs:
      app.kubernetes.io/name: splitserve
    includeSelectors: true

images:
  - name: splitserve
    newName: splitserve # where you pushed the cuda target
    newTag: cuda

configMapGenerator:
  - name: splitserve # any setting, as its variable
    literals:
      - SPLITSERVE_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct

secretGenerator:
  - name: splitserve
    envs: [secrets.env]

patches:
  - path: every-pod.yaml
    target: {kind: Deployment}
  - path: every-worker.yaml
    target: {kind: Deployment, name: splitserve-(prefill|decode)}
