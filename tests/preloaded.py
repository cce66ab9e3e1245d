"""What the server imports once, from which ranks and commands are forked. That saves seconds for each."""

import gc
import importlib

from tests.cli.commands import module_of

for name in ("torch._dynamo", "torch.utils.tensorboard", "pytest", "lightning.pytorch", "deepsup.lightning"):
    importlib.import_module(name)
for name in ("train", "check", "evaluate", "predict", "export"):
    importlib.import_module(module_of(name))
gc.freeze()  # or each child's first collection copies every page
