{{ include "idle" (dict "root" . "name" "metrics-server") }}
