name: schemas
on: [pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2  # the pull request's merge commit, and the branch that it goes into
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install .  # your project, which depends on typedtd
      - run: typedtd check --against HEAD^1 --format github
