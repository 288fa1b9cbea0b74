name: ci
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-latest
    env:
      # Set this repository variable to what pip installs devicehub from: a Git address or a wheel.
      DEVICEHUB_SOURCE: ${{ vars.DEVICEHUB_SOURCE }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${DEVICEHUB_SOURCE:?set this repository variable}"
      - run: pip install ".[test]"
      - run: pytest --devicehub mydevice
      - run: devicehub test -d mydevice --quiet
