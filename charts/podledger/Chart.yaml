apiVersion: v2
name: podledger
description: Records how every tracked pod ended before the pod disappears
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [flyte, finalizer, webhook]
