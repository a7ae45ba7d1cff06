#!/usr/bin/env bash
# Signs a webhook certificate with your CA and stores it in the Secret podledger-cert. Run it again to renew.
# Then install with --set certificate.secretName=podledger-cert. The new key is kept nowhere but in the Secret.
set -euo pipefail
usage="usage: $0 CA_CERT CA_KEY [NAMESPACE [SUBJECT_ALT_NAME]]"
ca_cert=${1:?$usage} ca_key=${2:?$usage} namespace=${3:-podledger}
alt_name=${4:-DNS:podledger.$namespace.svc}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=podledger \
  -keyout "$work/tls.key" -out "$work/request.csr"
openssl x509 -req -in "$work/request.csr" -CA "$ca_cert" -CAkey "$ca_key" -set_serial "0x$(openssl rand -hex 16)" \
  -days 365 -extfile <(printf 'subjectAltName=%s\nextendedKeyUsage=serverAuth\n' "$alt_name") -out "$work/tls.crt"
kubectl create secret generic podledger-cert --namespace "$namespace" --type kubernetes.io/tls --dry-run=client -o yaml \
  --from-file "$work/tls.crt" --from-file "$work/tls.key" --from-file "ca.crt=$ca_cert" |
  kubectl apply --server-side -f -
