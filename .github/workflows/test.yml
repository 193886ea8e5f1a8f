name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-node@v6
        with:
          node-version: 20
      - name: Install the shells whose completion is tested
        run: sudo apt-get update -q && sudo apt-get install -qy zsh fish
      # The lab needs root.
      - run: sudo modprobe br_netfilter && sudo sysctl fs.inotify.max_user_instances=1024
      - run: sudo env "PATH=$PATH" .ci/run

  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-node@v6
        with:
          node-version: 20
      - run: ./install.sh detect
      - run: npm run test:unit
