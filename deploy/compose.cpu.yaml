# A machine with no GPU: docker compose -f compose.cpu.yaml up. See docs/deploy.md.
name: tasuki
include: [compose/shared.yaml]

x-worker: &worker
  extends: { file: compose/templates.yaml, service: worker }
  build:
    target: cpu

services:
  decode:
    <<: *worker
    command: decode --device cpu
  prefill:
    <<: *worker
    command: prefill --device cpu
    # The lock under which workers agree to share weights and cores does not cross containers.
    depends_on:
      decode: { condition: service_healthy }

volumes:
  cache:
