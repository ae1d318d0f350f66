apiVersion: apps/v1
kind: Deployment
metadata: { name: web }
spec:
  replicas: 2
  selector: { matchLabels: { app: web } }
  template:
    metadata: { labels: { app: web } }
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: echo
          # For its Node.
          image: kube-proxy:local
          command: [node, /script/echo.cjs]
          env:
            - name: POD_IPS
              valueFrom: { fieldRef: { fieldPath: status.podIPs } }
          readinessProbe: { tcpSocket: { port: 8080 }, periodSeconds: 1, failureThreshold: 60 }
          volumeMounts: [{ name: script, mountPath: /script }]
      volumes: [{ name: script, configMap: { name: echo } }]
---
apiVersion: v1
kind: Service
metadata: { name: web }
spec:
  type: NodePort
  selector: { app: web }
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.80
  ipFamilies: [IPv4, IPv6]
  clusterIPs: [10.96.0.80, 'fd00:96::80']
  ports:
    - { name: tcp, protocol: TCP, port: 80, targetPort: 8080, nodePort: 30080 }
    - { name: udp, protocol: UDP, port: 80, targetPort: 8080, nodePort: 30080 }
---
apiVersion: v1
kind: Pod
metadata: { name: client }
spec:
  containers: [{ name: idle, image: 'busybox:local' }]
