defaults:
  - _self_
  - command
  - data: null  # the checkpoint's own
  - trainer: default

ckpt_path: null
split: null  # train, val or test; null is test where there is one
heads: "**"  # the heads to score
output: null  # a .csv or .json file for the table
plot: null  # a .png, .svg or .pdf file for a classifier's exits: accuracy against FLOPs
worst: 0  # also score each case by itself, and list so many of the worst
cases: null  # a .csv file for every case's scores
run_dir: .

hydra:
  help:
    template: |
      deepsup-evaluate prints the scores, parameters and FLOPs of each head of a checkpoint,
      a 95% interval for a recipe's Dice, accuracy or keypoint error, and for a classifier what early exits save.

        ckpt_path=FILE       required
        split=val            or train, or test, the default
        worst=20             list the worst cases, by loss and by score
        cases=FILE.csv       write every case's scores
        heads=PATTERN        fewer heads than all
        output=FILE.csv      or FILE.json: write the table too
        plot=FILE.png        draw a classifier's exits
        data.root=FOLDER     or any other key of the checkpoint's config
        trainer.devices=2    or any other argument of Lightning's Trainer
