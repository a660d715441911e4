seed_everything: 0
trainer:
  accelerator: cpu
  precision: bf16-true
  max_epochs: 1
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  callbacks:
    - class_path: devicesafe.lightning.DeviceSafe
      init_args:
        on_fault: repair
