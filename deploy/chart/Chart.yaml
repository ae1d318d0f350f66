apiVersion: v2
name: holdfast
description: An eBPF replacement for kube-proxy that works with the CNI you already have
version: 0.3.0
appVersion: 0.3.0
# The pod's appArmorProfile field.
kubeVersion: '>=1.30.0-0'
