# docker compose -f compose.yaml -f compose.gpu.yaml up --build
# Gives each worker a GPU of its own.

x-cuda: &cuda
  image: splitserve:cuda

services:
  key:
    <<: *cuda
    build:
      target: cuda
  router: *cuda
  prefill:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${PREFILL_GPU:-0}"], capabilities: [gpu]}
  decode:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${DECODE_GPU:-1}"], capabilities: [gpu]}
