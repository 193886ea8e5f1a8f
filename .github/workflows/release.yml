name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-node@v6
        with:
          node-version: 20
      - name: Check that the tag is the package's version
        run: test "$GITHUB_REF_NAME" = "v$(node -p 'require("./package.json").version')"
      - run: npm ci
      - run: scripts/release --url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - run: sudo modprobe br_netfilter && sudo sysctl fs.inotify.max_user_instances=1024
      - name: Test the very files that will be published
        run: sudo env "PATH=$PATH" SLIPWAY_TEST_RELEASE=dist/release .ci/run
      - uses: actions/upload-artifact@v7
        with:
          name: release
          path: dist/release/
          compression-level: 0

  start:
    name: Start on ${{ matrix.runner }}
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: release
      - run: SLIPWAY_RELEASE_URL="file://$PWD" sh install.sh render
      - name: Start on Alpine
        if: runner.os == 'Linux'
        run: >-
          docker run --rm -v "$PWD:/release:ro" -e SLIPWAY_RELEASE_URL=file:///release alpine:3.23
          sh -ec 'apk add curl libstdc++ libgcc; sh /release/install.sh render'

  # Apart from the build, so that no dependency's code runs with the right to sign or publish.
  publish:
    needs: start
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      id-token: write
      attestations: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: release
      - uses: actions/attest-build-provenance@v4
        with:
          subject-path: ${{ github.workspace }}/*
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes ./*
        env:
          GH_TOKEN: ${{ github.token }}
