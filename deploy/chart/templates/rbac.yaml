apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "holdfast.metadata" . | nindent 2 }}
---
# The role that Kubernetes itself keeps for kube-proxy.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "holdfast.name" . }}
  labels:
    app.kubernetes.io/name: {{ include "holdfast.name" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-proxier
subjects:
  - kind: ServiceAccount
    name: {{ include "holdfast.name" . }}
    namespace: {{ .Release.Namespace }}
