#!/bin/bash
# Runs in a lab host: fills /out with a node's programs and a containerd that already has the images in /images.
set -euo pipefail
install -D -t /out/usr/bin "$1"/{kubeadm,kubelet,kubectl}

systemctl start containerd
for archive in /images/*; do ctr -n k8s.io images import "$archive"; done
# Only the unpacked layers are needed.
find /var/lib/containerd/io.containerd.content.v1.content/blobs/sha256 -type f -size +9k -printf 'sha256:%f\n' |
  xargs ctr -n k8s.io content delete
systemctl stop containerd

# Docker copies /var into a volume for each node, so the layers stay outside it, behind links.
mkdir -p /out/kind/snapshots /out/var/lib
for snapshot in /var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots/*; do
  mv "$snapshot" /out/kind/snapshots/
  ln -s "/kind/snapshots/${snapshot##*/}" "$snapshot"
done
cp -a /var/lib/containerd /out/var/lib/
