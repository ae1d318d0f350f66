# Runs "holdfast doctor" on every node, and installs nothing. See docs/install.md.
# Written by scripts/render-manifests.sh from deploy/chart.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-doctor
  namespace: kube-system
  labels:
    app.kubernetes.io/name: holdfast-doctor
---
# The role that Kubernetes itself keeps for kube-proxy.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-doctor
  labels:
    app.kubernetes.io/name: holdfast-doctor
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-proxier
subjects:
  - kind: ServiceAccount
    name: holdfast-doctor
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-doctor
  namespace: kube-system
  labels:
    app.kubernetes.io/name: holdfast-doctor
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast-doctor
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: holdfast-doctor
    spec:
      serviceAccountName: holdfast-doctor
      terminationGracePeriodSeconds: 1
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
          configMap: { name: holdfast-doctor, optional: true }
        - name: kube-proxy-config
          configMap: { name: kube-proxy, optional: true }
      initContainers:
        - name: doctor
          command: ["holdfast","doctor","--pod-config","--hostname-override=$(NODE_NAME)"]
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
      containers:
        - name: done
          image: holdfast:0.3.0
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          command: [sleep, infinity]
          securityContext:
            capabilities:
              drop: [ALL]
