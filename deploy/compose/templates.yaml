# What the services extend.
services:
  container:
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local # it rotates, and the default does not

  tasuki:
    extends: container
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    env_file:
      - path: ../options.env
        required: false
    environment:
      TASUKI_HOST: 0.0.0.0
      TASUKI_METRICS_PORT: 9180
      TASUKI_REDIS: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379
      TASUKI_CLUSTER_SECRET: ${TASUKI_CLUSTER_SECRET:?set it in .env}
      TASUKI_DRAIN_TIMEOUT: 30
    stop_grace_period: 45s # longer than the drain
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          import http.client, sys
          service = http.client.HTTPConnection("127.0.0.1:9180")
          service.request("GET", "/health")
          sys.exit(service.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      start_period: 1h # for a download. It ends with the first success
    networks:
      default:
        aliases: [tasuki-metrics] # by which Prometheus finds however many there are

  worker:
    extends: tasuki
    environment:
      TASUKI_MODEL: ${TASUKI_MODEL:?set it in .env}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["cache:/cache"]
    # cuda-ipc and shm need one PID namespace. Were it a worker's, that one's death would end them all.
    pid: host
    depends_on: [redis]
