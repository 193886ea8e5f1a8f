{{/* Copied into every stand-in chart. `standIn.image` lets a test break a pod. */}}
{{- define "labels" -}}
{"app.kubernetes.io/name": {{ .name | quote }}, "app.kubernetes.io/instance": {{ .root.Release.Name | quote }}}
{{- end }}

{{- define "image" -}}
{{ (.Values.standIn).image | default "docker.io/library/busybox:1.37" | quote }}
{{- end }}

{{- define "idle" -}}
apiVersion: apps/v1
kind: {{ .kind | default "Deployment" }}
metadata:
  name: {{ .name }}
  labels: {{ include "labels" . }}
spec:
  {{- if not .kind }}
  replicas: 1
  {{- end }}
  selector:
    matchLabels: {{ include "labels" . }}
  template:
    metadata:
      labels: {{ include "labels" . }}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: {{ include "image" .root }}
{{- end }}

{{- define "service" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
spec:
  selector: {{ include "labels" . }}
  ports:
    - {name: {{ .portName }}, port: {{ .port }}, targetPort: {{ .target | default .port }}}
{{- end }}
