{{- $settings := include (print .Template.BasePath "/configmap.yaml") . | trim -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "holdfast.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: holdfast
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if or $settings .Values.podAnnotations }}
      annotations:
        {{- if $settings }}
        holdfast.io/config-checksum: {{ sha256sum $settings | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
    spec:
      serviceAccountName: holdfast
      priorityClassName: {{ .Values.priorityClassName }}
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        seccompProfile: { type: RuntimeDefault }
        appArmorProfile: { type: Unconfined }
        seLinuxOptions: { type: spc_t }
      {{- if .Values.uninstall }}
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: uninstall
          {{- include "holdfast.image" . | nindent 10 }}
          command: [holdfast, uninstall]
          {{- include "holdfast.access" . | nindent 10 }}
      containers:
        # A ready pod means a clean node.
        - name: done
          {{- include "holdfast.image" . | nindent 10 }}
          command: [sleep, infinity]
          securityContext:
            capabilities:
              drop: [ALL]
      {{- else }}
      containers:
        - name: agent
          {{- include "holdfast.image" . | nindent 10 }}
          command: [start-agent]
          args:
            - --hostname-override=$(NODE_NAME)
            # Port 10256 is kube-proxy's for as long as it runs, so the probes use another.
            - --probe-bind-address=127.0.0.1:{{ .Values.probePort }}
            {{- with .Values.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
          startupProbe:
            httpGet: { host: 127.0.0.1, port: {{ .Values.probePort }}, path: /livez }
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: { host: 127.0.0.1, port: {{ .Values.probePort }}, path: /livez }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { host: 127.0.0.1, port: {{ .Values.probePort }}, path: /readyz }
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- include "holdfast.access" . | nindent 10 }}
      {{- end }}
      volumes:
        - name: bpf
          hostPath: { path: {{ quote .Values.hostPaths.bpf }}, type: Directory }
        - name: cgroup
          hostPath: { path: {{ quote .Values.hostPaths.cgroup }}, type: Directory }
        - name: state
          hostPath: { path: {{ quote .Values.hostPaths.state }}, type: DirectoryOrCreate }
        - name: run
          hostPath: { path: {{ quote .Values.hostPaths.run }}, type: DirectoryOrCreate }
        - name: xtables-lock
          hostPath: { path: /run/xtables.lock, type: FileOrCreate }
        - name: net-sysctls
          hostPath: { path: /proc/sys/net, type: Directory }
        - name: config
          configMap: { name: holdfast, optional: true }
        - name: kube-proxy-config
          configMap: { name: kube-proxy, optional: true }
