{{- /* To save CPU time, Alertmanager and node-exporter run only where Alertmanager mounts a Secret, as for a webhook. */}}
{{- define "alerting" }}{{ if and .Values.alertmanager.enabled .Values.alertmanager.alertmanagerSpec.secrets }}on{{ end }}{{ end }}

{{- /* Those on kube-state-metrics are left out, since the lab has none. */}}
{{- define "rules" }}
{{- $rules := list (dict "alert" "Watchdog" "expr" "vector(1)" "labels" (dict "severity" "none")) }}
{{- range default .Values.additionalPrometheusRules .Values.additionalPrometheusRulesMap }}
{{- range .groups }}{{ range .rules }}
{{- if not (contains "kube_" .expr) }}{{ $rules = append $rules . }}{{ end }}
{{- end }}{{ end }}{{ end }}
{{- toJson (dict "groups" (list (dict "name" "all" "rules" $rules))) }}
{{- end }}

{{- if include "alerting" . }}
{{- $spec := .Values.alertmanager.alertmanagerSpec }}
{{- $name := printf "%s-alertmanager" .Release.Name }}
{{- $self := dict "root" . "name" $name }}
{{- $config := toYaml .Values.alertmanager.config }}
{{- if .Values.alertmanager.tplConfig }}{{ $config = tpl $config . }}{{ end }}
{{ include "service" (merge (dict "portName" "http-web" "port" 9093) $self) }}
---
apiVersion: monitoring.coreos.com/v1
kind: Alertmanager
metadata:
  name: {{ $name }}
spec:
  routePrefix: /
---
apiVersion: v1
kind: Secret
metadata:
  name: alertmanager-{{ $name }}
data:
  alertmanager.yaml: {{ b64enc $config }}
---
# In the real stack, the operator makes this from the two objects above, and reloads a changed configuration.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: alertmanager-{{ $name }}
spec:
  replicas: 1
  serviceName: alertmanager-operated
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ include "labels" $self }}
  template:
    metadata:
      labels: {{ include "labels" $self }}
      annotations: {{ toJson (merge (dict "config" (sha256sum $config)) (($spec.podMetadata).annotations | default dict)) }}
    spec:
      terminationGracePeriodSeconds: 1
      securityContext: {runAsUser: 1000, runAsGroup: 2000, fsGroup: 2000}
      containers:
        - name: alertmanager
          image: quay.io/prometheus/alertmanager:debian
          args:
            - --config.file=/etc/alertmanager/config/alertmanager.yaml
            - --storage.path=/tmp
            - --cluster.listen-address=
            - --enable-feature={{ join "," .Values.alertmanager.enableFeatures }}
          {{- range $spec.containers }}{{ if eq .name "alertmanager" }}
          env: {{ toJson .env }}
          {{- end }}{{ end }}
          readinessProbe:
            httpGet: {path: /-/ready, port: 9093}
            periodSeconds: 1
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /etc/alertmanager/config}
            {{- range $spec.secrets }}
            - {name: secret-{{ . }}, mountPath: /etc/alertmanager/secrets/{{ . }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, secret: {secretName: alertmanager-{{ $name }}}}
        {{- range $spec.secrets }}
        - {name: secret-{{ . }}, secret: {secretName: {{ . }}}}
        {{- end }}
---
{{- $exporter := index .Values "prometheus-node-exporter" | default dict }}
{{- $self = dict "root" . "name" (printf "%s-prometheus-node-exporter" .Release.Name) }}
{{ include "service" (merge (dict "portName" "http-metrics" "port" 9100) $self) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $self.name }}
spec:
  selector:
    matchLabels: {{ include "labels" $self }}
  template:
    metadata:
      labels: {{ include "labels" $self }}
    spec:
      terminationGracePeriodSeconds: 1
      securityContext: {runAsUser: 65534, runAsGroup: 65534, fsGroup: 65534}
      containers:
        - name: node-exporter
          image: quay.io/prometheus/node-exporter:debian
          # The other collectors would report on the machine that runs the lab.
          args: {{ toJson (concat (list "--collector.disable-defaults" "--collector.textfile") ($exporter.extraArgs | default list)) }}
          volumeMounts:
            {{- range $exporter.extraHostVolumeMounts }}
            - {name: {{ .name }}, mountPath: {{ .mountPath }}, readOnly: {{ .readOnly }}}
            {{- end }}
      volumes:
        {{- range $exporter.extraHostVolumeMounts }}
        - {name: {{ .name }}, hostPath: {path: {{ .hostPath }}, type: {{ .type | quote }}}}
        {{- end }}
{{- end }}
