# Runs Holdfast on every node, in shadow mode. See docs/install.md.
# Written by scripts/render-manifests.sh from deploy/chart.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast
  namespace: kube-system
  labels:
    app.kubernetes.io/name: holdfast
---
# The role that Kubernetes itself keeps for kube-proxy.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast
  labels:
    app.kubernetes.io/name: holdfast
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-proxier
subjects:
  - kind: ServiceAccount
    name: holdfast
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast
  namespace: kube-system
  labels:
    app.kubernetes.io/name: holdfast
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast
  minReadySeconds: 0
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: holdfast
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      serviceAccountName: holdfast
      priorityClassName: system-node-critical
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      securityContext:
        seccompProfile: { type: RuntimeDefault }
        appArmorProfile: { type: Unconfined }
        seLinuxOptions: { type: spc_t }
      volumes:
        - name: bpf
          hostPath: { path: "/sys/fs/bpf", type: Directory }
        - name: cgroup
          hostPath: { path: "/sys/fs/cgroup", type: Directory }
        - name: state
          hostPath: { path: "/var/lib/holdfast", type: DirectoryOrCreate }
        - name: run
          hostPath: { path: "/run/holdfast", type: DirectoryOrCreate }
        - name: xtables-lock
          hostPath: { path: /run/xtables.lock, type: FileOrCreate }
        - name: net-sysctls
          hostPath: { path: /proc/sys/net, type: Directory }
        - name: config
          configMap: { name: holdfast, optional: true }
        - name: kube-proxy-config
          configMap: { name: kube-proxy, optional: true }
        - name: proc
          hostPath: { path: /proc, type: Directory }
      initContainers:
        - name: mount-bpffs
          image: holdfast:0.3.0
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          command:
            - sh
            - -c
            - >-
              [ "$(stat -fc %T /sys/fs/bpf)" = bpf_fs ] ||
              nsenter --mount=/host/proc/1/ns/mnt mount -t bpf -o mode=700 bpf "$0"
            - "/sys/fs/bpf"
          securityContext:
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE]
          volumeMounts:
            - { name: bpf, mountPath: /sys/fs/bpf, readOnly: true }
            - { name: proc, mountPath: /host/proc, readOnly: true }
      containers:
        - name: agent
          command: [start-agent]
          args:
            - --hostname-override=$(NODE_NAME)
            - --default-mode=shadow
            # Ports 10256 and 10249 are kube-proxy's for as long as it runs.
            - --probe-bind-address=127.0.0.1:10266
          # This waits rather than fails, since each failed probe is a Warning Event.
          startupProbe:
            exec:
              command: [await-agent, "10266"]
            periodSeconds: 1
            timeoutSeconds: 300
            failureThreshold: 2
          livenessProbe:
            httpGet: { host: 127.0.0.1, port: 10266, path: /livez }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { host: 127.0.0.1, port: 10266, path: /readyz }
            periodSeconds: 2
            timeoutSeconds: 5
          image: holdfast:0.3.0
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
          resources:
            requests:
              cpu: 50m
              memory: 256Mi
          securityContext:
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
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-keeper
  namespace: kube-system
  labels:
    app.kubernetes.io/name: holdfast-keeper
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast-keeper
  # A keeper that cannot take over exits within this time, and then the old pod stays.
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: holdfast-keeper
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      securityContext:
        seccompProfile: { type: RuntimeDefault }
        appArmorProfile: { type: Unconfined }
        seLinuxOptions: { type: spc_t }
      volumes:
        - name: run
          hostPath: { path: "/run/holdfast", type: DirectoryOrCreate }
      containers:
        - name: keeper
          image: holdfast:0.3.0
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          command: [holdfast-keeper, --supervised, "/run/holdfast/api.sock"]
          resources:
            requests:
              cpu: 1m
              memory: 8Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: run, mountPath: /run/holdfast }
