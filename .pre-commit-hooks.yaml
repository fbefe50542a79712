- id: typedtd-check
  name: typedtd check
  description: Compare record classes with their snapshots, stubs and data files.
  entry: typedtd check
  # It imports the project's own modules, so it runs in the project's own environment.
  language: system
  pass_filenames: false
  always_run: true
