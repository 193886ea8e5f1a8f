grafana:
  service: { port: 80 }
  admin: { existingSecret: "", passwordKey: admin-password }
  persistence: { enabled: false, size: 10Gi }
prometheus:
  prometheusSpec: { retention: 10d, retentionSize: 0B, storageSpec: {} }
alertmanager:
  enabled: true
  alertmanagerSpec: { secrets: [] }
  config:
    route: { receiver: "null", group_by: [namespace], group_wait: 30s, group_interval: 5m, repeat_interval: 12h }
    receivers: [{ name: "null" }]
