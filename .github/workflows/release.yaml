# A tag such as v0.3.0 publishes the image and the chart to this repository's GitHub packages, and
# makes a release with the manifests and the npm tarball.
name: Release

on:
  push:
    tags: ['v*']

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 24
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3

      - name: Check that the tag, the package and the chart have one version
        run: |
          version=${GITHUB_REF_NAME#v}
          test "$(node --print 'require("./package.json").version')" = "$version"
          grep -qxF "version: $version" deploy/chart/Chart.yaml
          grep -qxF "appVersion: $version" deploy/chart/Chart.yaml
          {
            echo "VERSION=$version"
            echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}"
            echo "CHARTS=oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
          } >>"$GITHUB_ENV"

      - name: Package the chart, the manifests and the npm tarball
        run: |
          sed -i "/# No image is published/d; s|^  repository: holdfast$|  repository: $IMAGE|" \
            deploy/chart/values.yaml
          sh scripts/render-manifests.sh
          mkdir "$RUNNER_TEMP/chart" "$RUNNER_TEMP/assets"
          helm package deploy/chart --destination "$RUNNER_TEMP/chart"
          npm ci --include=dev --ignore-scripts
          npm pack --pack-destination "$RUNNER_TEMP/assets"
          cp deploy/*.yaml deploy/monitoring/* "$RUNNER_TEMP/assets"

      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx build --platform linux/amd64,linux/arm64 --file deploy/Dockerfile \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --tag "$IMAGE:$VERSION" --sbom=true --push .
          helm push "$RUNNER_TEMP/chart/holdfast-$VERSION.tgz" "$CHARTS"
          gh release create "$GITHUB_REF_NAME" --generate-notes "$RUNNER_TEMP"/assets/*
