# Two replicas behind SGLang's gateway, one GPU each:
# MODEL=openai/gpt-oss-20b docker compose -f compose.router.yaml up
x-replica: &replica
  build: .
  image: minidsv4
  command: ["serve", "${MODEL:-minidsv4-stories}"]
  volumes: ["weights:/weights", "cache:/cache"]
  environment: [HF_TOKEN]
  ulimits: { memlock: -1 } # for pinned memory
  stop_grace_period: 40s # longer than --shutdown-timeout
  restart: on-failure

services:
  replica0:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]
  replica1:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]
  router:
    build:
      dockerfile_inline: |
        FROM python:3.12-slim
        RUN pip install --no-cache-dir sglang-router==0.3.2
        USER 10001
        ENTRYPOINT ["python", "-m", "sglang_router.launch_router"]
    command: >-
      --host 0.0.0.0 --port 8000 --prometheus-host 127.0.0.1 --policy cache_aware
      --worker-urls http://replica0:8000 http://replica1:8000
    ports: ["127.0.0.1:8000:8000"] # The replicas publish none, and nothing asks for a key.
    depends_on:
      replica0: { condition: service_healthy }
      replica1: { condition: service_healthy }
    restart: on-failure

volumes:
  weights:
  cache:
