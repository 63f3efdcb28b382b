# The default stack: `docker compose up`, then http://127.0.0.1:8000.
# More speech workers: `docker compose up --scale piper=2`.
name: omnibus

x-omnibus: &omnibus
  build:
    context: .
    dockerfile: deploy/Dockerfile
  environment:
    OMNIBUS_NATS: nats://nats:4222
    OMNIBUS_STACK: default
  depends_on: [nats]
  init: true
  restart: unless-stopped
  stop_grace_period: 35s # on SIGTERM, the requests under way get 30 s to finish

x-cpu-torch-worker: &cpu-torch-worker
  <<: *omnibus
  build:
    context: .
    dockerfile: deploy/Dockerfile
    args: {EXTRAS: "[torch]", TORCH_INDEX: "https://download.pytorch.org/whl/cpu"}
  volumes: [models:/home/omnibus/.cache/huggingface]

x-gpu-worker: &gpu-worker
  <<: *omnibus
  build:
    context: .
    dockerfile: deploy/Dockerfile
    args: {EXTRAS: "[torch]"}
  environment:
    OMNIBUS_NATS: nats://nats:4222
    HF_TOKEN: ${HF_TOKEN:-} # for gated models
  volumes: [models:/home/omnibus/.cache/huggingface]
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  nats: # reachable by the other services alone
    image: nats:2.11-alpine
    command: [--config, /etc/nats/omnibus.conf]
    volumes: [nats:/data, ./deploy/nats.conf:/etc/nats/omnibus.conf:ro]
    restart: unless-stopped

  gateway:
    <<: *omnibus
    command: [gateway, --host, 0.0.0.0, --port, "8000"]
    ports: ["${OMNIBUS_HOST:-127.0.0.1}:${OMNIBUS_PORT:-8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 5m # the first start downloads the models

  voices:
    <<: *omnibus
    command: [worker, voices]

  piper:
    <<: *omnibus
    command: [worker, piper]
    volumes: [models:/home/omnibus/.cache/huggingface]

  whisper:
    <<: *cpu-torch-worker
    command: [worker, whisper]

  smollm2:
    <<: *cpu-torch-worker
    command: [worker, smollm2]

  assistant: # whisper, smollm2 and piper as one chat model
    <<: *omnibus
    command: [worker, assistant]

  kokoro: # docker compose --profile kokoro up
    <<: *omnibus
    profiles: [kokoro]
    command: [worker, kokoro]
    environment:
      OMNIBUS_NATS: nats://nats:4222
    volumes: [models:/home/omnibus/.cache/huggingface]

  qwen3-tts: # docker compose --profile qwen3-tts up
    <<: *gpu-worker
    profiles: [qwen3-tts]
    command: [worker, qwen3-tts, --stack, qwen3-tts]

  voxcpm2: # docker compose --profile voxcpm2 up
    <<: *gpu-worker
    profiles: [voxcpm2]
    command: [worker, voxcpm2, --stack, voxcpm2]

  hyperclovax: # docker compose --profile hyperclovax up
    <<: *omnibus
    profiles: [hyperclovax]
    command: [worker, hyperclovax, --stack, hyperclovax, --stage, pipeline]

  hyperclovax-thinker:
    <<: *gpu-worker
    profiles: [hyperclovax]
    command: [worker, hyperclovax, --stack, hyperclovax, --stage, thinker]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${THINKER_GPU:-0}"], capabilities: [gpu]}]

  hyperclovax-image-decoder:
    <<: *gpu-worker
    profiles: [hyperclovax]
    command: [worker, hyperclovax, --stack, hyperclovax, --stage, image-decoder]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${IMAGE_GPU:-1}"], capabilities: [gpu]}]

  hyperclovax-audio-decoder:
    <<: *gpu-worker
    profiles: [hyperclovax]
    command: [worker, hyperclovax, --stack, hyperclovax, --stage, audio-decoder]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${AUDIO_GPU:-2}"], capabilities: [gpu]}]

  sound: # docker compose --profile sound up
    <<: *gpu-worker
    profiles: [sound]
    command: [worker, stable-audio, --stack, sound]

  image: # docker compose --profile image up
    <<: *gpu-worker
    profiles: [image]
    command: [worker, stable-diffusion, --stack, image]

volumes:
  nats:
  models:
