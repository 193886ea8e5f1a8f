{{ include "idle" (dict "root" . "name" "vpa-recommender") }}
