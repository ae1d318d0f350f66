{{/* Names are fixed, since a node can run only one Holdfast. The doctor's differ, so both can exist. */}}
{{- define "holdfast.name" -}}
{{ ternary "holdfast-doctor" "holdfast" .Values.doctor }}
{{- end }}

{{- define "holdfast.metadata" -}}
name: {{ include "holdfast.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  app.kubernetes.io/name: {{ include "holdfast.name" . }}
{{- end }}

{{/*
The given addresses or, where kubeadm was told to leave kube-proxy out, the one that it publishes.
*/}}
{{- define "holdfast.apiServers" -}}
{{- if .Values.apiServers }}
{{- join "," .Values.apiServers }}
{{- else if not (lookup "v1" "ConfigMap" .Release.Namespace "kube-proxy") }}
{{- $info := lookup "v1" "ConfigMap" "kube-public" "cluster-info" }}
{{- with (dig "data" "kubeconfig" "" $info | fromYaml).clusters }}
{{- (first .).cluster.server }}
{{- end }}
{{- end }}
{{- end }}
