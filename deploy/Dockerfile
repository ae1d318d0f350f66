# From the project's root: docker build --file deploy/Dockerfile --tag holdfast:0.3.0 .
# For both architectures: docker buildx build --platform linux/amd64,linux/arm64 ...
ARG BASE=docker.io/library/node:24-bookworm-slim

FROM $BASE AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends clang-19 cmake g++ libbpf-dev llvm-19 make
WORKDIR /source
COPY package.json package-lock.json ./
RUN npm ci --include=dev --ignore-scripts --no-audit --no-fund
COPY . .
RUN npm run build \
 && npm prune --omit=dev --ignore-scripts --no-audit --no-fund \
 && find node_modules -type f \( -name '*.d.ts' -o -name '*.map' \) -delete \
 && mkdir /holdfast \
 && cp -r --parents LICENSE package.json dist node_modules \
      build/holdfast.node build/holdfast-keeper build/*.bpf.o /holdfast \
 && chmod +x /holdfast/dist/bundle/holdfast.js

FROM $BASE AS runtime
# Only libbpf is needed to serve. The others remove what kube-proxy leaves behind.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libbpf1 iproute2 ipset iptables ipvsadm nftables \
 && rm -rf /var/lib/apt/lists/* /var/cache/debconf /usr/share/man /opt/yarn* \
      /usr/local/include /usr/local/lib/node_modules /usr/local/share \
 && find /usr/local/bin -xtype l -delete \
 && ln -s /opt/holdfast/dist/bundle/holdfast.js /usr/local/bin/holdfast \
 && ln -s /opt/holdfast/build/holdfast-keeper /usr/local/bin/holdfast-keeper \
 && ln -s /var/lib/holdfast/kube-proxy /var/lib/kube-proxy

# A fresh start, so that what was removed above is in no layer.
FROM scratch
COPY --from=runtime / /
COPY --from=build /holdfast /opt/holdfast
COPY deploy/start-agent.sh /usr/local/bin/start-agent
COPY deploy/await-agent.sh /usr/local/bin/await-agent
COPY deploy/leave-node.sh /usr/local/bin/leave-node
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
LABEL org.opencontainers.image.title=Holdfast org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["holdfast"]
CMD ["--help"]
