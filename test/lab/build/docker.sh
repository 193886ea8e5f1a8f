#!/usr/bin/env bash
# docker.sh OUT BASE: the files that give a host Docker.
set -euo pipefail
base=$2
cd "$1"
cp -al "$base/opt/lab/docker/." .
mkdir -p etc/docker/certs.d/registry.lab.test etc/systemd/system/{multi-user,sockets}.target.wants
ln -s /opt/lab/ca.crt etc/docker/certs.d/registry.lab.test/ca.crt
ln -s /usr/lib/systemd/system/docker.service etc/systemd/system/multi-user.target.wants/
ln -s /usr/lib/systemd/system/docker.socket etc/systemd/system/sockets.target.wants/
echo '{"storage-driver": "overlay2"}' >etc/docker/daemon.json
cp -a "$base"/etc/{group,gshadow} etc/
echo 'docker:x:900:dev' >>etc/group
echo 'docker:!::dev' >>etc/gshadow
