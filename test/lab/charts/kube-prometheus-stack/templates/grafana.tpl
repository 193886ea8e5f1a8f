{{- $grafana := .Values.grafana }}
{{- $name := printf "%s-grafana" .Release.Name }}
{{- $self := dict "root" . "name" $name }}
{{ include "service" (merge (dict "portName" "http-web" "port" $grafana.service.port "target" 3000) $self) }}
{{- if not $grafana.admin.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
stringData: {admin-user: admin, admin-password: {{ randAlphaNum 20 | quote }}}
{{- end }}
{{- if $grafana.persistence.enabled }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  {{- with $grafana.persistence.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ $grafana.persistence.size }}}
  {{- with $grafana.persistence.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: 1
  selector:
    matchLabels: {{ include "labels" $self }}
  template:
    metadata:
      labels: {{ include "labels" $self }}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: grafana
          image: {{ include "image" . }}
          {{- with $grafana.admin.existingSecret }}
          env:
            - name: GF_SECURITY_ADMIN_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ . }}, key: {{ $grafana.admin.passwordKey }}}
          {{- end }}
          volumeMounts:
            - {name: storage, mountPath: /var/lib/grafana}
      volumes:
        - name: storage
          {{- if $grafana.persistence.enabled }}
          persistentVolumeClaim: {claimName: {{ $name }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
