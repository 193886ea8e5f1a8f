name: Exhaustive tests

on:
  workflow_dispatch:
  schedule:
    - cron: "43 2 * * 6"

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.option }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { option: --full, minutes: 240 }
          # The VMs have emulated CPUs and run one at a time, so they get the longest time that GitHub allows.
          - { option: --vm, minutes: 360 }
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ matrix.minutes }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          # Some tests build the first release from its commit.
          fetch-depth: 0
      - uses: actions/setup-node@v6
        with:
          node-version: 20
      # The lab needs root.
      - run: sudo modprobe br_netfilter && sudo sysctl fs.inotify.max_user_instances=1024
      - run: sudo env "PATH=$PATH" .ci/run "$OPTION"
        env:
          OPTION: ${{ matrix.option }}
