#!/bin/sh
# Slipway's supervisor for the PipeOps agent.
#
#   supervisor.sh PORT run COMMAND...   runs the agent, and starts it again whenever it is not registered
#   supervisor.sh PORT ready            succeeds only while the agent is registered
#
# The agent never retries after a failed first connection, a 401 or a 403, but its probes still return 200.
# shellcheck disable=SC2016,SC2086
port=$1 action=$2
shift 2

# The kubelet restarts a container immediately only if it ran for ten minutes, and otherwise waits up to five minutes.
# So a supervisor that has run longer exits, and the kubelet, Docker or systemd restarts it. Before that time, the
# supervisor restarts the agent itself.
YOUNG_SECONDS=660
LONGEST_PAUSE=45
SECONDS_TO_REGISTER=180
SECONDS_TO_RECONNECT=30
SECONDS_TO_REACH_API=300

here=${0%/*}
if [ -e "$here/busybox" ]; then
  # The agent's image has no other binaries and no C library.
  tool="$here/ld.so --library-path $here $here/busybox"
  send() { $tool timeout 5 $tool nc 127.0.0.1 "$port"; }
else
  tool=
  send() { timeout 5 bash -c 'exec 3<>"/dev/tcp/127.0.0.1/$0" && cat >&3 && cat <&3' "$port"; }
fi

read_health() { health=$(printf 'GET /health HTTP/1.0\r\n\r\n' | send 2>/dev/null); }
says() { case $health in *"\"$1\":$2"*) ;; *) return 1 ;; esac; }
is_registered() { says connected true && says registered true && says connection_state '"connected"'; }

if [ "$action" = ready ]; then
  read_health
  is_registered && exit
  echo 'The agent is not registered with PipeOps. Run "slipway status" to see the cause.'
  exit 1
fi

log() { printf '{"level":"%s","msg":"%s","supervisor":"%s"}\n' "$1" "$3" "$2" >&2; }
tick() { read -r now _ </proc/uptime && now=${now%.*}; }
# The sleep runs in the background, so that a signal interrupts the wait.
rest() { $tool sleep "$1" & wait $!; }
is_running() { [ -n "$agent" ] && kill -0 "$agent" 2>/dev/null; }

stop_agent() {
  kill "$agent" 2>/dev/null
  for _ in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20; do is_running && rest 0.25; done
  kill -9 "$agent" 2>/dev/null
  wait "$agent"
  agent=
}

account=/var/run/secrets/kubernetes.io/serviceaccount
# state METHOD [BODY] sends a request for the agent's own ConfigMap, through the agent's proxy to the API server.
state() {
  path=/api/v1/namespaces/${PIPEOPS_STATE_NAMESPACE:-$($tool cat $account/namespace)}
  {
    printf '%s %s/configmaps/%s HTTP/1.0\r\n' "$1" "$path" "${PIPEOPS_STATE_CONFIGMAP_NAME:-pipeops-agent-state}"
    printf 'Authorization: Bearer %s\r\n' "$($tool cat $account/token)"
    printf 'Content-Type: application/merge-patch+json\r\nContent-Length: %s\r\n\r\n%s' "${#2}" "$2"
    # The agent cancels a request if the client closes the connection.
    $tool sleep 3
  } | send 2>/dev/null
}

note_cluster_id() {
  [ -e $account/token ] || return
  cluster_id=$(state GET '' | $tool sed -n 's/.*"cluster_id": *"\([^"]*\)".*/\1/p')
}

# After a 401 or a 403 the agent deletes its cluster ID, and it would then register as a new cluster.
restore_cluster_id() {
  [ -n "$cluster_id" ] && says connected false && says registered false || return 0
  for _ in 1 2 3; do
    rest 1
    case $(state PATCH "{\"data\":{\"cluster_id\":\"$cluster_id\"}}") in HTTP/1.?\ 200*) return ;; esac
  done
}

# An agent that cannot read its ConfigMap at startup registers as a new cluster. After a reboot, the pod may start
# before the Kubernetes API Service is reachable.
await_api() {
  [ -e $account/token ] && [ -n "$tool" ] || return 0
  tick
  deadline=$((now + SECONDS_TO_REACH_API))
  until $tool nc -w 3 "$KUBERNETES_SERVICE_HOST" "$KUBERNETES_SERVICE_PORT" </dev/null >/dev/null 2>&1; do
    tick
    [ "$now" -lt "$deadline" ] || return 0
    rest 1
  done
}

# Returns when this agent process can no longer register, and sets $ending to the reason.
watch_agent() {
  cluster_id='' registered='' ending=exited
  tick
  deadline=$((now + SECONDS_TO_REGISTER))
  while is_running; do
    read_health
    tick
    if is_registered; then
      [ -n "$registered" ] || log info registered 'The agent is registered with PipeOps'
      [ -n "$cluster_id" ] || note_cluster_id
      registered=yes pause=2 deadline=$((now + SECONDS_TO_RECONNECT))
      rest 5
    elif says registered false && says connection_state '"connected"' || [ "$now" -ge "$deadline" ]; then
      ending=stuck
      return
    else
      registered=
      rest 1
    fi
  done
}

trap '[ -z "$agent" ] || stop_agent; exit 0' TERM INT
tick
started=$now pause=2
while :; do
  await_api
  "$@" &
  agent=$!
  watch_agent
  [ $ending = exited ] || restore_cluster_id
  stop_agent
  log warning $ending "The agent is not registered with PipeOps, and starts again in $pause s"
  rest $pause
  [ $((now - started)) -lt $YOUNG_SECONDS ] || exit 1
  pause=$((pause * 2 < LONGEST_PAUSE ? pause * 2 : LONGEST_PAUSE))
  # The agent logs why it cannot connect as a warning.
  case $* in *--log-level=warn) ;; *--log-level=error*) set -- "$@" --log-level=warn ;; esac
done
