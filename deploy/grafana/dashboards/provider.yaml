apiVersion: 1
providers:
  - name: tasuki
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
