{{- with (.Values.standIn).hook }}
# Runs a test's script as a hook, during which Helm holds the release pending.
apiVersion: batch/v1
kind: Job
metadata:
  name: loki-hook
  annotations:
    helm.sh/hook: post-install,post-upgrade
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{ include "labels" (dict "root" $ "name" "loki-hook") }}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - name: hook
          image: {{ .image | default "docker.io/library/busybox:1.37" | quote }}
          command: [sh, -c, {{ .script | quote }}]
{{- end }}
