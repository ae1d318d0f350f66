image:
  # No image is published. Build deploy/Dockerfile, and name the place that you pushed it to.
  repository: holdfast
  # The chart's appVersion, if empty.
  tag: ''
  pullPolicy: IfNotPresent
  pullSecrets: []

# The API server's real addresses, as in [https://10.0.0.1:6443]. Not needed on a kubeadm cluster.
apiServers: []

# Fields of a KubeProxyConfiguration, as in {clusterCIDR: 10.244.0.0/16}. They are merged over
# kube-proxy's own, field by field.
config: {}

# More flags for `holdfast agent`, as in [--xdp=native].
extraArgs: []

# On the node's loopback, for the kubelet alone.
probePort: 10266

# Where the node keeps these.
hostPaths:
  bpf: /sys/fs/bpf
  cgroup: /sys/fs/cgroup
  state: /var/lib/holdfast
  run: /run/holdfast

# No memory limit: the kernel's tables are charged to the agent that made them.
resources:
  requests:
    cpu: 50m
    memory: 256Mi

# A node goes on forwarding while its agent is replaced.
maxUnavailable: 10%

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
podLabels: {}
podAnnotations: {}

# Runs `holdfast uninstall` on each node in place of the agent. Start kube-proxy first.
uninstall: false
