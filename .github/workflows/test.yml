name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_NO_CACHE_DIR: "1"  # A cache would keep a second copy of torch's 3 GB of downloads.

jobs:
  # Each has a runner to itself: an environment takes about 7 GB, and a runner promises only 14.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Provide for the tests of Ray and the widgets, which would skip
        # The image has a browser already. Ubuntu's chromium package is only a snap.
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --yes --no-install-recommends iproute2 util-linux fonts-dejavu-core
          sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0  # for unshare
          command -v chromium || command -v google-chrome
      - run: make test
      - run: make test-slow
      - run: make gpu-check  # On the CPU, so that it is in order when a GPU comes

  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-install
