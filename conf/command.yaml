# What all commands share: Hydra makes no folder and no log of its own.
hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
  job_logging:
    handlers:
      file:
        delay: true
    root:
      level: WARNING
      handlers: [console]
