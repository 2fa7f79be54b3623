# All but the workers.
services:
  redis:
    extends: { file: templates.yaml, service: container }
    image: redis:8.2-bookworm
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    # On standard input, to keep the password off the command line. Workers republish what it loses.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        bind 0.0.0.0
        port 6379
        save ""
        requirepass "$$REDISCLI_AUTH"
        END
    healthcheck:
      test: [CMD-SHELL, "redis-cli -h 127.0.0.1 -p 6379 ping | grep -q PONG"]
      interval: 10s
      timeout: 5s

  gateway:
    extends: { file: templates.yaml, service: tasuki }
    build:
      target: gateway
    command: [gateway, --port, "8000", --grpc-port, "50051"]
    init: true
    environment:
      TASUKI_API_KEY: ${TASUKI_API_KEY:?set it in .env}
    ports:
      - ${PUBLIC_HOST:-0.0.0.0}:${HTTP_PORT:-8000}:8000
      - ${PUBLIC_HOST:-0.0.0.0}:${GRPC_PORT:-50051}:50051
    depends_on: [redis]

  prometheus:
    extends: { file: templates.yaml, service: container }
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/compose.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    extends: { file: templates.yaml, service: container }
    profiles: [monitoring]
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/tasuki.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes: ["../grafana:/etc/grafana/provisioning:ro", "grafana:/var/lib/grafana"]
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
  grafana:
