"""The runs of ``deepsup-train`` whose last checkpoints are stored, and the two ways to score one."""

import json

from tests.cli.commands import scores_of, succeed
from tests.stored import folders

EPOCHS = 20
_UNET2D = "experiment=unet2d model.widths=[4,4,4] model.depths=[1,1,1] data.patch_size=[16,16]"
_UNET3D = "experiment=unet3d model.widths=[4,4,4] model.depths=[1,1,1] data.patch_size=[8,8,8]"
_CT_WINDOW = "{_target_:tests.stored.networks.ct_window,_partial_:true}"

RUNS = {
    "classification": (
        folders.table,
        "experiment=classifier model.model.widths=[4,4] model.model.blocks=1 model.taps=[layer1] data.size=8",
    ),
    "detection": (
        folders.coco,
        "experiment=grid_detector model.widths=[4,8,8] data.size=32 optimizer.lr=0.02 scheduler.milestones=[18]",
    ),
    "edges": (folders.outlines, "model.stages=1 data.size=16"),
    "keypoints": (folders.deeplabcut, "experiment=hourglass model.stacks=2 model.widths=[4] data.size=32 data.sigma=1"),
    "segmentation-patients": (folders.patients, _UNET2D),
    "segmentation-nnunet": (folders.nnunet, _UNET2D),
    "segmentation-nnunet-fold": (folders.nnunet, f"{_UNET2D} data.fold=1"),
    "segmentation-volumes": (folders.volumes, f"{_UNET3D} module.hd95=true"),
    "segmentation-volumes-transform": (
        folders.volumes,
        f"{_UNET3D} data.transform={_CT_WINDOW} data.standardize=false",  # in f076781 a transform turned that off
    ),
}


def evaluated(checkpoint, folder, *overrides):
    """The validation scores of ``deepsup-evaluate`` on ``folder/data``, as ``{"score/head": value}``."""
    options = ("data.root=data", "split=val", "trainer.accelerator=cpu", "output=heads.json", *overrides)
    succeed(folder, "evaluate", f"ckpt_path={checkpoint}", *options)
    table = json.loads((folder / "heads.json").read_text())
    return {
        f"{score}/{head}": value
        for head, row in table.items()
        for score, value in row.items()
        if score not in ("parameters", "flops")
    }


def rescored(checkpoint, folder):
    """The scores of a resume that has nothing left to train. Only these have the total, ``val/loss``."""
    succeed(folder, "train", f"ckpt_path={checkpoint}", "data.root=data", "run_dir=again")
    return scores_of(folder / "again")
