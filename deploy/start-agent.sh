#!/bin/sh
# Usage: start-agent [FLAG...]
# Runs the agent in its pod, with whatever configuration the cluster has. See docs/install.md.
set -eu

# The ConfigMaps "holdfast" and "kube-proxy". Either may be missing.
own=/etc/holdfast
inherited=/etc/kube-proxy
# A link into the state folder, at the path by which kubeadm's config.conf names its kubeconfig.
kept=/var/lib/kube-proxy

# The node keeps a copy, so that deleting kube-proxy's ConfigMap changes nothing here.
mkdir -p "$(readlink "$kept")"
for file in "$inherited"/*; do
  [ -s "$file" ] || continue
  cp "$file" "$kept/.draft"
  sync "$kept/.draft"
  mv "$kept/.draft" "$kept/${file##*/}"
done

if [ -s "$own/config.conf" ]; then
  set -- "--config=$own/config.conf" "$@"
elif [ -s "$kept/config.conf" ]; then
  set -- "--config=$kept/config.conf" "$@"
fi

if [ -s "$own/api-servers" ]; then
  set -- "--master=$(cat "$own/api-servers")" "$@"
elif [ -s "$kept/kubeconfig.conf" ]; then
  set -- "--master=$(sed -n 's/^ *server: *//p' "$kept/kubeconfig.conf" | paste -sd,)" "$@"
else
  cat >&2 <<'END'
The API server's real address is unknown: this node has never seen kubeadm's kube-proxy ConfigMap.
Trying the `kubernetes` ClusterIP, which a new node cannot reach. Give the address, then restart:
  kubectl -n kube-system create configmap holdfast --from-literal=api-servers=https://HOST:6443
or set the Helm value apiServers.
END
fi

exec holdfast agent "$@"
