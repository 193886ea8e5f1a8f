{{- if not (.Values.loki).schemaConfig }}
{{- fail "loki.schemaConfig is required" }}
{{- end }}
{{- $persistence := .Values.singleBinary.persistence }}
{{- $self := dict "root" . "name" "loki" }}
{{ include "service" (merge (dict "portName" "http-metrics" "port" 3100) $self) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: loki
spec:
  replicas: {{ .Values.singleBinary.replicas }}
  serviceName: loki-headless
  selector:
    matchLabels: {{ include "labels" $self }}
  {{- if $persistence.enableStatefulSetAutoDeletePVC }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}
  {{- end }}
  template:
    metadata:
      labels: {{ include "labels" $self }}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: loki
          image: {{ include "image" . }}
          volumeMounts:
            - {name: storage, mountPath: /var/loki}
  {{- if $persistence.enabled }}
  volumeClaimTemplates:
    - metadata:
        name: storage
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ $persistence.size }}}
        {{- with $persistence.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
  {{- else }}
      volumes:
        - {name: storage, emptyDir: {}}
  {{- end }}
