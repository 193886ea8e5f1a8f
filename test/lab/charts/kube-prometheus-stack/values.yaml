grafana:
  service: { port: 80 }
  admin: { existingSecret: "", passwordKey: admin-password }
  persistence: { enabled: false, size: 10Gi }
prometheus:
  prometheusSpec: { retention: 10d, retentionSize: 0B, storageSpec: {} }
