# A machine with 2, 4 or 8 NVIDIA GPUs, and a worker on each. See docs/deploy.md.
name: tasuki
include: [compose/shared.yaml]

x-worker: &worker
  extends: { file: compose/templates.yaml, service: worker }
  build:
    target: cuda
  ipc: host
  ulimits:
    memlock: -1
  # To copy from a peer's GPU a worker must see it. So each sees all, and --device pins it.
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  prefill-0: { <<: *worker, command: "prefill --device cuda:0" }
  decode-1: { <<: *worker, command: "decode --device cuda:1" }
  decode-2: { <<: *worker, command: "decode --device cuda:2", profiles: [4-gpus, 8-gpus] }
  decode-3: { <<: *worker, command: "decode --device cuda:3", profiles: [4-gpus, 8-gpus] }
  prefill-4: { <<: *worker, command: "prefill --device cuda:4", profiles: [8-gpus] }
  decode-5: { <<: *worker, command: "decode --device cuda:5", profiles: [8-gpus] }
  decode-6: { <<: *worker, command: "decode --device cuda:6", profiles: [8-gpus] }
  decode-7: { <<: *worker, command: "decode --device cuda:7", profiles: [8-gpus] }

volumes:
  cache:
