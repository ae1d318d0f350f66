{{/* Names are fixed, since a node can run only one Holdfast. */}}
{{- define "holdfast.metadata" -}}
name: holdfast
namespace: {{ .Release.Namespace }}
labels:
  app.kubernetes.io/name: holdfast
{{- end }}

{{- define "holdfast.image" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What a container needs to work on the datapath. */}}
{{- define "holdfast.access" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: # docs/privileges.md gives the reason for each line.
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: [NET_ADMIN, NET_RAW, SYS_ADMIN]
volumeMounts:
  - { name: bpf, mountPath: /sys/fs/bpf }
  - { name: cgroup, mountPath: /sys/fs/cgroup, readOnly: true }
  - { name: state, mountPath: /var/lib/holdfast }
  - { name: run, mountPath: /run/holdfast }
  - { name: xtables-lock, mountPath: /run/xtables.lock }
  - { name: net-sysctls, mountPath: /host/proc/sys/net }
  - { name: config, mountPath: /etc/holdfast, readOnly: true }
  - { name: kube-proxy-config, mountPath: /etc/kube-proxy, readOnly: true }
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
