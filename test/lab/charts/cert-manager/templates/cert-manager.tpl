{{ include "idle" (dict "root" . "name" "cert-manager") }}
