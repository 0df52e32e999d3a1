# `docker compose up` serves on http://127.0.0.1:8000. docs/deployment.md has the rest.
name: splitserve

x-image: &image
  image: splitserve:cpu
  pull_policy: never # the key service builds it
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-process: &process
  <<: *image
  restart: unless-stopped
  stop_grace_period: 130s # longer than --drain-timeout
  environment: # each comes from your shell or from .env, if it is set there
    SPLITSERVE_MODEL:
    SPLITSERVE_MAX_MODEL_LEN:
    SPLITSERVE_API_KEY:
    SPLITSERVE_ADMIN_KEY:
    HF_TOKEN:
  volumes:
    - cache:/cache
    - keys:/keys:ro

x-worker: &worker
  <<: *process
  shm_size: 1gb
  depends_on:
    router:
      condition: service_started
  healthcheck:
    test: [CMD-SHELL, "find /tmp/splitserve/heartbeat -newermt '10 seconds ago' | grep -q ."]
    interval: 10s
    start_period: 15m

services:
  key: # makes the cluster key on the first start, and exits
    <<: *image
    build:
      context: .
      target: cpu
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        umask 077
        test -s /keys/cluster.yaml ||
          python -c 'import secrets; print("cluster_key:", repr(secrets.token_hex(32)))' >/keys/cluster.yaml
    healthcheck:
      disable: true
    volumes:
      - keys:/keys

  router:
    <<: *process
    command: [router, --config, /keys/cluster.yaml, --listen, "tcp://0.0.0.0:5555"]
    ports:
      - "127.0.0.1:8000:8000"
    depends_on:
      key:
        condition: service_completed_successfully

  prefill:
    <<: *worker
    command: [worker, --config, /keys/cluster.yaml, --role, prefill, --router, "tcp://router:5555"]

  decode:
    <<: *worker
    command: [worker, --config, /keys/cluster.yaml, --role, decode, --router, "tcp://router:5555"]

volumes:
  cache:
  keys:
