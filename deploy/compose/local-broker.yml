# Opens the broker to publishers on this machine, with no password:
#   docker compose -f docker-compose.yml -f deploy/compose/local-broker.yml up
services:
  nats:
    ports: ["127.0.0.1:${OMNIBUS_NATS_PORT:-4222}:4222"]
