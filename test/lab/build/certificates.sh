#!/usr/bin/env bash
# certificates.sh OUT: a private CA, and one certificate for all lab names.
set -euo pipefail
cd "$1"
certificate() { openssl req -x509 -days 3650 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 "$@"; }
certificate -subj '/CN=Slipway lab CA' -keyout ca.key -out ca.crt
certificate -subj '/CN=lab.test' -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key \
  -addext 'basicConstraints=CA:FALSE' -addext 'subjectAltName=DNS:*.lab.test,DNS:lab.test,IP:10.77.0.1'
rm ca.key
install -D -m 644 ca.crt public/opt/lab/ca.crt
