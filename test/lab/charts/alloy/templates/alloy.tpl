{{ include "idle" (dict "root" . "name" "alloy" "kind" "DaemonSet") }}
