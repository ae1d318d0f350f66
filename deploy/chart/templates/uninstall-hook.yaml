{{- /*
What `helm uninstall` runs first, in two steps. Each is a DaemonSet that works on every node, and a
Job that waits for it, since Helm waits only for Jobs. Helm deletes all of it afterwards.
*/}}
{{- define "holdfast.hook" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}

{{- if not .Values.doctor }}
{{- $account := dict "root" . "name" "holdfast-uninstall" "weight" 0 }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "holdfast.hook" $account | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "holdfast.hook" $account | nindent 2 }}
rules:
  - { apiGroups: [''], resources: [pods], verbs: [list] }
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [holdfast-check, holdfast-hand-back]
    verbs: [get]
  - { apiGroups: [apps], resources: [daemonsets], resourceNames: [holdfast], verbs: [patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "holdfast.hook" (set $account "weight" 1) | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-uninstall }
subjects:
  - { kind: ServiceAccount, name: holdfast-uninstall, namespace: {{ .Release.Namespace }} }

{{- $hook := list "node" "/opt/holdfast/dist/helm/main.js" }}
{{- $commands := dict
  "check" (append $hook "check-node")
  "hand-back" (list "leave-node" (print "--drain-timeout=" .Values.drainTimeout)) }}
{{- range $index, $step := list "check" "hand-back" }}
{{- $name := print "holdfast-" $step }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "holdfast.hook" (dict "root" $ "name" $name "weight" (add 2 (mul 2 $index))) | nindent 2 }}
spec:
  {{- include "holdfast.onEveryNode" (dict "root" $ "name" $name "container" $step "command" (get $commands $step)) | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "holdfast.hook" (dict "root" $ "name" $name "weight" (add 3 (mul 2 $index))) | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: holdfast-uninstall
      restartPolicy: Never
      {{- include "holdfast.placement" $ | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: { type: RuntimeDefault }
      volumes:
        {{- include "holdfast.configVolumes" $ | nindent 8 }}
      containers:
        - name: wait
          {{- include "holdfast.image" $ | nindent 10 }}
          command: {{ concat $hook (list (print "await-" $step) $.Release.Namespace (toString $.Values.uninstallTimeoutSeconds)) | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            {{- include "holdfast.configMounts" $ | nindent 12 }}
{{- end }}
{{- end }}
