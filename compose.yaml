# docker compose up cpu
# MODEL=deepseek-ai/DeepSeek-V4.1-Flash GPUS=8 docker compose up gpu
x-server: &server
  ports: ["127.0.0.1:8000:8000"]
  volumes: ["weights:/weights", "cache:/cache"]
  environment: [HF_TOKEN, MINIDSV4_API_KEY]
  stop_grace_period: 40s # longer than --shutdown-timeout
  restart: on-failure:3

services:
  gpu:
    <<: *server
    profiles: [gpu]
    build: .
    image: minidsv4
    command: ["serve", "${MODEL:-minidsv4-stories}", "--tensor-parallel-size", "${GPUS:-1}"]
    shm_size: 16gb # for NCCL
    ulimits: { memlock: -1 } # for pinned memory
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
  cpu:
    <<: *server
    profiles: [cpu]
    build: { context: ., args: { VARIANT: cpu } }
    image: minidsv4:cpu
    command: ["serve", "${MODEL:-minidsv4-stories}"]

volumes:
  weights:
  cache:
