{{- $self := dict "root" . "name" "traefik" }}
{{ include "idle" $self }}
---
apiVersion: v1
kind: Service
metadata:
  name: traefik
spec:
  type: {{ .Values.service.spec.type }}
  selector: {{ include "labels" $self }}
  ports:
    {{- range $name, $port := .Values.ports }}
    - name: {{ $name }}
      port: {{ $port.exposedPort }}
      {{- with $port.nodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata:
  name: traefik
  annotations:
    ingressclass.kubernetes.io/is-default-class: "true"
spec:
  controller: traefik.io/ingress-controller
