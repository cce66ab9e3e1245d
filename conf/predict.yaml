defaults:
  - _self_
  - command

ckpt_path: null
input: null
output: predictions
head: null
overwrite: false
device: null
probabilities: false

hydra:
  help:
    template: |
      deepsup-predict writes a checkpoint's result for each input, at the input's own size.

        ckpt_path=FILE    required
        input=PATH        required: a file, a folder, or a pattern such as 'scans/**/*_t1.nii.gz'
        output=FOLDER     default: predictions
        head=NAME         a side head; default: the main head
        probabilities=true  for a segmentation, also save each class's probability
        overwrite=true    replace results of the same name
        device=cpu        default: a GPU if there is one
