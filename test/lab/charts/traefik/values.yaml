service:
  spec: { type: LoadBalancer }
ports:
  web: { exposedPort: 80 }
  websecure: { exposedPort: 443 }
