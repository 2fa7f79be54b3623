# A machine with no GPU: docker compose -f compose.cpu.yaml up. See docs/deploy.md.
name: tasuki
include: [compose/shared.yaml]

x-worker: &worker
  extends: { file: compose/templates.yaml, service: worker }
  build:
    target: cpu

services:
  prefill: { <<: *worker, command: "prefill --device cpu" }
  decode: { <<: *worker, command: "decode --device cpu" }

volumes:
  cache:
