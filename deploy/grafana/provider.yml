apiVersion: 1
providers:
  - name: nibble
    type: file
    options: {path: /etc/grafana/dashboards}
