# Two workers, the router and Prometheus:  docker compose -f deploy/compose.yaml up --build
# First create secrets/api-keys and secrets/control-keys beside this file; see docs/deploy.md.
name: caravan

x-worker: &worker
  build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
  command:
    - --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - --api-keys-file=/run/secrets/api-keys
    - --control-keys-file=/run/secrets/control-keys
    - --http-listen=0.0.0.0:8000
    # The events contain prompts and require no key, so only the router mounts their sockets.
    - --kv-events-zmq=ipc:///events/live
    - --kv-events-replay=ipc:///events/replay
    - --kv-events-hash=sha256_cbor
    - --trusted-network
  secrets: [api-keys, control-keys]
  stop_grace_period: 30s # Longer than the 25 s default of --shutdown-grace.
  environment: [HF_TOKEN]
  # A worker sizes its threads and its KV pool from these limits.
  cpus: ${WORKER_CPUS:-1}
  mem_limit: ${WORKER_MEMORY:-2g}
  restart: unless-stopped

services:
  worker-1:
    <<: *worker
    volumes: [models:/cache, events-1:/events]
  worker-2:
    <<: *worker
    volumes: [models:/cache, events-2:/events]

  router:
    build: {context: .., dockerfile: deploy/Dockerfile, target: router}
    command:
      - --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --worker=http://worker-1:8000,ipc:///events-1/live,ipc:///events-1/replay
      - --worker=http://worker-2:8000,ipc:///events-2/live,ipc:///events-2/replay
    volumes: [events-1:/events-1:ro, events-2:/events-2:ro]
    stop_grace_period: 30s
    ports: ["127.0.0.1:30000:30000"]
    depends_on: [worker-1, worker-2]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.0
    configs:
      - {source: prometheus, target: /etc/prometheus/prometheus.yml}
      - {source: alerts, target: /etc/prometheus/alerts.yml}
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

volumes:
  models:
  events-1:
  events-2:

secrets:
  api-keys: {file: secrets/api-keys}
  control-keys: {file: secrets/control-keys}

configs:
  alerts:
    file: prometheus/alerts.yml
  prometheus:
    content: |
      global: {scrape_interval: 5s, evaluation_interval: 15s}
      rule_files: [alerts.yml]
      scrape_configs:
        - job_name: caravan
          static_configs: [{targets: ["worker-1:9464", "worker-2:9464"]}]
        - job_name: router
          static_configs: [{targets: ["router:29000"]}]
