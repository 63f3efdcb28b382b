# Use this on the machine that others join. Its broker is open to the network, and asks for a password:
#   docker compose -f docker-compose.yml -f deploy/compose/head.yml up
services:
  nats:
    command: [--config, /etc/nats/omnibus/head.conf]
    ports: ["${OMNIBUS_NATS_HOST:-0.0.0.0}:${OMNIBUS_NATS_PORT:-4222}:4222"]
    environment: # The inner quotes stop NATS from reading a password that starts with a digit as a number.
      STACK_PASSWORD: '"${STACK_PASSWORD:?set it in .env, as docs/deploy.md shows}"'
      APP_PASSWORD: '"${APP_PASSWORD:?set it in .env, as docs/deploy.md shows}"'
      EDITOR_PASSWORD: '"${EDITOR_PASSWORD:?set it in .env, as docs/deploy.md shows}"'
