"""Which files each split's loader serves."""


def files_of(data):
    """By split, from the root. A split that the data lacks has an empty loader, and is left out."""
    loaders = {split: getattr(data, f"{split}_dataloader")() for split in ("train", "val", "test")}
    return {
        split: [loader.dataset.file_of(i).relative_to(data.root).as_posix() for i in range(len(loader.dataset))]
        for split, loader in loaders.items()
        if len(loader)
    }
