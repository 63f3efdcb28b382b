# Use this on a further machine that runs only workers. Name the workers to run:
#   docker compose -f docker-compose.yml -f deploy/compose/join.yml up piper
x-needs:
  - ${OMNIBUS_HEAD:?set it in .env to the head's HOST:PORT}
  - ${STACK_PASSWORD:?set it in .env to the head's}

services:
  nats:
    profiles: [head]
  gateway:
    profiles: [head]
  voices:
    profiles: [head]
  # A pipeline's stages may run on other machines.
  assistant:
    depends_on: !reset []
  hyperclovax:
    depends_on: !reset []
