defaults:
  - _self_
  - command

ckpt_path: null
input: null
output: predictions
head: null
overwrite: false
device: null

hydra:
  help:
    template: |
      deepsup-predict writes a checkpoint's result for each input, at the input's own size.

        ckpt_path=FILE    required
        input=PATH        required: a file, or a folder of them
        output=FOLDER     default: predictions
        head=NAME         a side head; default: the main head
        overwrite=true    replace results of the same name
        device=cpu        default: a GPU if there is one
