defaults:
  - _self_
  - command
  - data: edges
  - model: hed_small
  # A recipe's network brings its LightningModule. Any other gets the `module` below.
  - optional module: ${model}
  - criterion: hed
  - balance: null
  - optimizer: adamw
  - scheduler: cosine
  - trainer: default
  - callbacks: default
  - logger: tensorboard
  - experiment: null
  - debug: null

name: default  # unless set, that of the experiment
seed: 0
run_dir: runs/${name}/${now:%Y-%m-%d_%H-%M-%S}
ckpt_path: null  # a checkpoint to resume, or `last`
init_from: null  # a file of weights to start a new run from
test: true  # score the test split after training
monitor: val/loss  # chooses best.ckpt; null keeps last.ckpt only
monitor_mode: null  # min or max; null is min for a loss, and else as the metric has it
compile: false  # run the network through torch.compile
surrogate: []  # for deepsup-check: autograd Functions whose gradient differs on purpose
list_taps: false  # for deepsup-check: also list the submodules that can take a side head

module:
  _target_: deepsup.DeepSupervisionModule

hydra:
  sweep:
    dir: ${run_dir}
  help:
    template: |
      deepsup-train trains a deeply supervised network; deepsup-check tries the same set-up without training.
      With no arguments: a small HED on synthetic scenes.

      Common overrides:
        experiment=NAME          a recipe, from the list below
        data.root=FOLDER         its real data, in place of synthetic scenes
        data.batch_size=8  optimizer.lr=1e-3  seed=1
        trainer.max_epochs=20    or any other argument of Lightning's Trainer
        trainer=ddp              all GPUs
        criterion.side_weight=0  deep supervision off
        run_dir=FOLDER           where config, events and checkpoints go
        ckpt_path=last           resume; or give a checkpoint's path
        init_from=FILE           fine-tune: a new run from these weights
        callbacks=[ema,early_stopping]
        --config-dir FOLDER      your own configs
        --multirun seed=0,1,2    several runs
        --cfg job                print the whole config

      Groups (choose with GROUP=OPTION):
      $APP_CONFIG_GROUPS
