# The default stack: `docker compose up`, then http://127.0.0.1:8000. docs/deploy.md has the rest.
name: omnibus

x-environment: &environment
  # The broker checks the password only with deploy/compose/head.yml.
  OMNIBUS_NATS: nats://stack:${STACK_PASSWORD:-none}@${OMNIBUS_HEAD:-nats:4222}
  OMNIBUS_LOG_FORMAT: ${OMNIBUS_LOG_FORMAT:-text}
  OMNIBUS_LOG_LEVEL: ${OMNIBUS_LOG_LEVEL:-info}
  # Workers put this stack's default models on their cards, whichever stack their own settings come from.
  OMNIBUS_DEFAULTS_FROM: ${OMNIBUS_STACK:-default}
  HF_TOKEN: ${HF_TOKEN:-} # Gated models need this.

x-model-environment: &model-environment
  <<: *environment
  OMNIBUS_MANAGED: "1" # The model runs in a child process, so that it can be unloaded while the container stays up.
  OMNIBUS_IDLE_UNLOAD: ${OMNIBUS_IDLE_UNLOAD:-}

x-volumes:
  - &models models:/home/omnibus/.cache/huggingface
  - &cache cache:/home/omnibus/.cache/omnibus
  - &gpus gpus:/home/omnibus/gpus
  - &triton triton:/home/omnibus/.triton
  # This is a checkpoint, or a folder with a stack.toml. A mount needs a source even if nothing reads it.
  - &own
    type: bind
    source: ${OMNIBUS_FOLDER:-./deploy/compose}
    target: /home/omnibus/own
    read_only: true
    bind: {create_host_path: false}

x-service: &service
  restart: unless-stopped
  logging: {driver: local} # This driver rotates its files, which Docker's default does not.

x-worker: &worker
  <<: *service
  build: {context: ., dockerfile: deploy/Dockerfile, target: worker}
  environment: *model-environment
  volumes: [*models, *cache]
  init: true
  stop_grace_period: 35s # On SIGTERM, the requests in flight get 30 s to finish.

x-cpu-worker: &cpu-worker
  <<: *worker
  build: {context: ., dockerfile: deploy/Dockerfile, target: worker-cpu}

# Compose would give every replica the same GPU. So each worker sees all GPUs, and they divide them by size.
x-gpu-worker: &gpu-worker
  <<: *worker
  build: {context: ., dockerfile: deploy/Dockerfile, target: worker-cuda}
  environment: &gpu-environment
    <<: *model-environment
    OMNIBUS_GPU_LOCKS: /home/omnibus/gpus
  volumes: [*models, *cache, *gpus, *triton]
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  nats: # Only the other services can reach it.
    <<: *service
    image: nats:2.11-alpine
    command: [--config, /etc/nats/omnibus/single.conf]
    volumes: [nats:/data, ./deploy/nats:/etc/nats/omnibus:ro]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "4222"]
      interval: 10s

  gateway:
    <<: *service
    build: {context: ., dockerfile: deploy/Dockerfile, target: gateway}
    command: gateway --host 0.0.0.0 --port 8000 ${OMNIBUS_FOLDER:+--stack own}
    environment:
      <<: *environment
      OMNIBUS_STACK: ${OMNIBUS_STACK:-default}
      OMNIBUS_API_KEY: ${OMNIBUS_API_KEY:-}
      OMNIBUS_MAX_REQUESTS_PER_KEY: ${OMNIBUS_MAX_REQUESTS_PER_KEY:-}
      OMNIBUS_ALLOWED_ORIGINS: ${OMNIBUS_ALLOWED_ORIGINS:-}
      OMNIBUS_ALLOWED_HOSTS: ${OMNIBUS_ALLOWED_HOSTS:-}
      OMNIBUS_ALLOWED_MEDIA_DOMAINS: ${OMNIBUS_ALLOWED_MEDIA_DOMAINS:-}
    volumes: [*own]
    ports: ["${OMNIBUS_HOST:-127.0.0.1}:${OMNIBUS_PORT:-8000}:8000"]
    depends_on: [nats, voices]
    init: true
    stop_grace_period: 35s

  voices:
    <<: *worker
    command: [worker, voices]

  turns: # This finds where speech starts and ends in a live conversation.
    <<: *cpu-worker
    command: [worker, turns]

  piper:
    <<: *worker
    command: [worker, piper, --stack, default]

  whisper:
    <<: *cpu-worker
    command: [worker, whisper, --stack, default]

  smollm2:
    <<: *cpu-worker
    command: [worker, smollm2, --stack, default]

  assistant: # This chains whisper, smollm2 and piper into one chat model.
    <<: *worker
    command: [worker, assistant, --stack, default]
    depends_on: [whisper, smollm2, piper, turns] # Compose then stops them only once the chats have finished.

  # Each of these is added by its profile: docker compose --profile kokoro up

  wyoming: # This serves Home Assistant. It has no keys: see docs/home-assistant.md.
    <<: *service
    profiles: [wyoming]
    build: {context: ., dockerfile: deploy/Dockerfile, target: gateway}
    command: wyoming --host 0.0.0.0 --port 10300 ${OMNIBUS_FOLDER:+--stack own}
    environment:
      <<: *environment
      OMNIBUS_STACK: ${OMNIBUS_STACK:-default}
    volumes: [*own]
    ports: ["${OMNIBUS_WYOMING_HOST:-127.0.0.1}:${OMNIBUS_WYOMING_PORT:-10300}:10300"]
    healthcheck: # The image's own check is the gateway's.
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 10300))"]
    init: true
    stop_grace_period: 35s

  own: # OMNIBUS_FOLDER=./my-folder docker compose up gateway own
    <<: *cpu-worker
    profiles: [own]
    command: [worker, own]
    environment:
      <<: *model-environment
      OMNIBUS_DEFAULTS_FROM: ""
    volumes: [*models, *cache, *own]

  own-cuda:
    <<: *gpu-worker
    profiles: [own-cuda]
    command: [worker, own]
    environment:
      <<: *gpu-environment
      OMNIBUS_DEFAULTS_FROM: ""
      OMNIBUS_TENSOR_PARALLEL_SIZE: ${OMNIBUS_TENSOR_PARALLEL_SIZE:-}
    volumes: [*models, *cache, *gpus, *triton, *own]
    shm_size: 1gb

  kokoro:
    <<: *worker
    profiles: [kokoro]
    command: [worker, kokoro]

  qwen3-tts:
    <<: *gpu-worker
    profiles: [qwen3-tts]
    command: [worker, qwen3-tts, --stack, qwen3-tts]

  voxcpm2:
    <<: *gpu-worker
    profiles: [voxcpm2]
    command: [worker, voxcpm2, --stack, voxcpm2]

  higgs-v2:
    <<: *gpu-worker
    profiles: [higgs-v2]
    command: [worker, higgs-v2, --stack, higgs-v2]

  higgs-v3:
    <<: *gpu-worker
    profiles: [higgs-v3]
    command: [worker, higgs-v3, --stack, higgs-v3]

  voxtral-tts:
    <<: *gpu-worker
    profiles: [voxtral-tts]
    command: [worker, voxtral-tts, --stack, voxtral-tts]

  ming-tts:
    <<: *gpu-worker
    profiles: [ming-tts]
    command: [worker, ming-tts, --stack, ming-tts]

  fish-speech:
    <<: *gpu-worker
    profiles: [fish-speech]
    command: [worker, fish-speech, --stack, fish-speech]

  moss-tts:
    <<: *gpu-worker
    profiles: [moss-tts]
    command: [worker, moss-tts, --stack, moss-tts]

  cosyvoice3:
    <<: *gpu-worker
    profiles: [cosyvoice3]
    command: [worker, cosyvoice3, --stack, cosyvoice3]

  ming-flash:
    <<: *gpu-worker
    profiles: [ming-flash]
    command: [worker, ming-flash, --stack, ming-flash]

  moss-realtime:
    <<: *gpu-worker
    profiles: [moss-realtime]
    command: [worker, moss-realtime, --stack, moss-realtime]

  moss-nano:
    <<: *gpu-worker
    profiles: [moss-nano]
    command: [worker, moss-nano, --stack, moss-nano]

  audex:
    <<: *gpu-worker
    profiles: [audex]
    command: [worker, audex, --stack, audex]

  audex-tta:
    <<: *gpu-worker
    profiles: [audex-tta]
    command: [worker, audex-tta, --stack, audex-tta]

  glm-tts:
    <<: *gpu-worker
    profiles: [glm-tts]
    command: [worker, glm-tts, --stack, glm-tts]

  step-audio2:
    <<: *gpu-worker
    profiles: [step-audio2]
    command: [worker, step-audio2, --stack, step-audio2]

  ming-moe:
    <<: *gpu-worker
    profiles: [ming-moe]
    command: [worker, ming-moe, --stack, ming-moe]

  indextts:
    <<: *gpu-worker
    profiles: [indextts]
    command: [worker, indextts, --stack, indextts]

  indextts-2:
    <<: *gpu-worker
    profiles: [indextts-2]
    command: [worker, indextts-2, --stack, indextts-2]

  vevo2:
    <<: *gpu-worker
    profiles: [vevo2]
    command: [worker, vevo2, --stack, vevo2]

  covo-audio:
    <<: *gpu-worker
    profiles: [covo-audio]
    command: [worker, covo-audio, --stack, covo-audio]

  hyperclovax:
    <<: *worker
    profiles: [hyperclovax]
    command: [worker, hyperclovax, --stack, hyperclovax, --stage, pipeline]
    depends_on: [hyperclovax-thinker, hyperclovax-image-decoder, hyperclovax-audio-decoder, turns]

  hyperclovax-thinker:
    <<: *gpu-worker
    profiles: [hyperclovax]
    command: [worker, hyperclovax, --stack, hyperclovax, --stage, thinker]
    environment:
      <<: *gpu-environment
      OMNIBUS_TENSOR_PARALLEL_SIZE: ${OMNIBUS_TENSOR_PARALLEL_SIZE:-}
    shm_size: 1gb # NCCL passes data between GPUs through /dev/shm, for which Docker's 64 MB is too little.

  hyperclovax-image-decoder:
    <<: *gpu-worker
    profiles: [hyperclovax]
    command: [worker, hyperclovax, --stack, hyperclovax, --stage, image-decoder]

  hyperclovax-audio-decoder:
    <<: *gpu-worker
    profiles: [hyperclovax]
    command: [worker, hyperclovax, --stack, hyperclovax, --stage, audio-decoder]

  sound:
    <<: *gpu-worker
    profiles: [sound]
    command: [worker, stable-audio, --stack, sound]

  image:
    <<: *gpu-worker
    profiles: [image]
    command: [worker, stable-diffusion, --stack, image]

volumes:
  nats:
  models:
  cache: # This holds what a model's first start makes from its files.
  gpus:
  triton: # Kernels are compiled once, and not at every start.
