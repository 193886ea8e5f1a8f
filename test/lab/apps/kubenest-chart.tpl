{{- $name := printf "%s-%s" .Release.Name .Chart.Name }}
{{- $secret := .Values.kubenest.operatorTokenSecret | default "kubenest-operator-token" }}
{{- if .Values.kubenest.jwtSecret }}
apiVersion: v1
kind: Secret
metadata: { name: kubenest-operator-token }
stringData:
  token: {{ quote .Values.kubenest.jwtSecret }}
  cluster-id: {{ quote .Values.kubenest.clusterID }}
{{- end }}
{{- with .Values.kubenest.bootstrapController.gitToken }}
---
apiVersion: v1
kind: Secret
metadata: { name: {{ $name }}-bootstrap }
stringData: { git-token: {{ quote . }} }
{{- end }}
---
apiVersion: v1
kind: Service
metadata: { name: {{ $name }}-controller-manager-metrics-service }
spec:
  ports: [{ port: 8443 }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: {{ $name }}-controller-manager }
spec:
  selector:
    matchLabels: { app.kubernetes.io/instance: {{ .Release.Name }}, control-plane: controller-manager }
  template:
    metadata:
      labels: { app.kubernetes.io/instance: {{ .Release.Name }}, control-plane: controller-manager }
      annotations: {{ toJson (.Values.podAnnotations | default dict) }}
    spec:
      containers:
        - name: manager
          image: ghcr.io/kubenesthq/operator:lab
          command: [/kubenest-operator]
          readinessProbe: { httpGet: { path: /readyz, port: 8081 }, periodSeconds: 1 }
          env:
            - { name: KUBENEST_BACKEND_URL, value: {{ quote .Values.kubenest.backendURL }} }
            - { name: CHART_VERSION, value: {{ quote .Chart.Version }} }
            - { name: KUBENEST_JWT_TOKEN, valueFrom: { secretKeyRef: { name: {{ $secret }}, key: token } } }
            - { name: CLUSTER_ID, valueFrom: { secretKeyRef: { name: {{ $secret }}, key: cluster-id } } }
{{- if .Values.bootstrap.argocd.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-argocd-server
  labels: { app.kubernetes.io/instance: {{ .Release.Name }}, app.kubernetes.io/name: argocd-server }
spec:
  type: {{ (index .Values "argo-cd").server.service.type }}
  ports: [{ port: 443 }]
{{- end }}
