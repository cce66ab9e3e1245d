defaults:
  - _self_
  - command

ckpt_path: null
format: null
head: null
output: null
input_shape: null
dynamic: true

hydra:
  help:
    template: |
      deepsup-export writes one head of a checkpoint for deployment, and checks it against the original.
      FILE.json beside it gives the inputs' shapes, and a recipe's names and preparation.

        ckpt_path=FILE             required
        format=weights             the plain network's state dict; or pt2 or onnx alone
        head=NAME                  a side head, as an early exit; default: the main head
        output=FILE.onnx           or FILE.pt2; default: both, beside the checkpoint
        input_shape=[1,3,224,224]  or a list of one for each input; default: as in training
        dynamic=false              fix the batch and image size
