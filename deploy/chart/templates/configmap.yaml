{{- $servers := include "holdfast.apiServers" . }}
{{- if or $servers .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "holdfast.metadata" . | nindent 2 }}
data:
  {{- with $servers }}
  api-servers: {{ quote . }}
  {{- end }}
  {{- with .Values.config }}
  config.conf: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    kind: KubeProxyConfiguration
    {{- omit . "apiVersion" "kind" | toYaml | nindent 4 }}
  {{- end }}
{{- end }}
