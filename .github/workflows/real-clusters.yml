name: Real clusters

on:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  scenario:
    strategy:
      fail-fast: false
      matrix:
        type: [k3s, k3d, kind, minikube]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-node@v6
        with:
          node-version: 20
      - run: npm ci && npm run build
      - name: Remove the runner's own tools, so that the pinned ones are downloaded
        run: for tool in kind minikube helm; do sudo rm -f "$(command -v "$tool")"; done
      - run: scripts/test-real.sh --disposable "$TYPE"
        env:
          TYPE: ${{ matrix.type }}
          # Optional: without it, everything but the agent is tested.
          PIPEOPS_TOKEN: ${{ secrets.PIPEOPS_TOKEN }}
