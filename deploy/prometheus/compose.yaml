# Prometheus's configuration under Docker Compose.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tasuki
    dns_sd_configs:
      - names: [tasuki-metrics]
        type: A
        port: 9180
        refresh_interval: 10s
