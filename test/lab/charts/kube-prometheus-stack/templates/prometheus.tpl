{{- $spec := .Values.prometheus.prometheusSpec }}
{{- $name := printf "%s-prometheus" .Release.Name }}
{{- $self := dict "root" . "name" $name }}
{{ include "service" (merge (dict "portName" "http-web" "port" 9090) $self) }}
---
apiVersion: monitoring.coreos.com/v1
kind: Prometheus
metadata:
  name: {{ $name }}
spec:
  retention: {{ $spec.retention }}
  routePrefix: /
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  prometheus.yml: |
    global: {scrape_interval: 1s, evaluation_interval: 1s, external_labels: {{ tpl (toJson ($spec.externalLabels | default dict)) . }}}
    scrape_configs:
      - job_name: {{ $name }}
        static_configs:
          - targets: [{{ (.Values.standIn).target | default "localhost:9090" | quote }}]
  {{- if include "alerting" . }}
      - job_name: node-exporter
        static_configs:
          - targets: ["{{ $name }}-node-exporter:9100"]
    alerting:
      alertmanagers:
        - static_configs:
            - targets: ["{{ .Release.Name }}-alertmanager:9093"]
    rule_files: [/etc/prometheus/rules.yml]
  rules.yml: {{ include "rules" . | toJson }}
  {{- end }}
---
# In the real stack, the operator makes this from the object above.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prometheus-{{ $name }}
spec:
  replicas: 1
  serviceName: prometheus-operated
  selector:
    matchLabels: {{ include "labels" $self }}
  template:
    metadata:
      labels: {{ include "labels" $self }}
      annotations:
        target: {{ (.Values.standIn).target | default "itself" | quote }}
        alerting: {{ include "alerting" . | quote }}
    spec:
      terminationGracePeriodSeconds: 10
      containers:
        - name: prometheus
          image: quay.io/prometheus/prometheus:debian
          args:
            - --config.file=/etc/prometheus/prometheus.yml
            - --rules.alert.resend-delay=3s
            - --storage.tsdb.path=/prometheus
            - --storage.tsdb.retention.time={{ $spec.retention }}
            - --storage.tsdb.retention.size={{ $spec.retentionSize }}
          readinessProbe:
            httpGet: {path: /-/ready, port: 9090}
            periodSeconds: 1
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /etc/prometheus}
            - {name: prometheus-{{ $name }}-db, mountPath: /prometheus}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
  {{- with $spec.storageSpec.volumeClaimTemplate }}
  volumeClaimTemplates:
    - metadata:
        name: prometheus-{{ $name }}-db
      spec: {{ toJson .spec }}
  {{- else }}
        - {name: prometheus-{{ $name }}-db, emptyDir: {}}
  {{- end }}
