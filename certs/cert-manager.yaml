# A webhook certificate from cert-manager, for the release "podledger" in the namespace "podledger":
#
#   kubectl apply -f certs/cert-manager.yaml
#   helm upgrade podledger charts/podledger -n podledger --reset-then-reuse-values --set certificate.secretName=podledger-cert
#
# podledger copies ca.crt into its caBundle and picks up renewals, so cert-manager's CA injector is not needed.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: podledger, namespace: podledger}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: podledger-ca, namespace: podledger}
spec:
  isCA: true
  commonName: podledger CA
  secretName: podledger-ca
  duration: 43800h
  privateKey: {algorithm: ECDSA}
  issuerRef: {name: podledger}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: podledger-ca, namespace: podledger}
spec:
  ca: {secretName: podledger-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: podledger, namespace: podledger}
spec:
  secretName: podledger-cert
  dnsNames: [podledger.podledger.svc]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA}
  issuerRef: {name: podledger-ca}
