"""`dlimp demo`: streams augmented batches and reports their speed."""

from dlimp import _native, transforms
from dlimp._cli import reaching
from dlimp._cli.measuring import OPENVLA_AUGMENTATION, frames_per_second
from dlimp._core import trees
from dlimp._formats.rlds_fields import list_fields
from dlimp._formats.rlds_metadata import read_metadata
from dlimp.dataset import DLataset

_BATCH = 64
_SIZE = (224, 224)


def run(path: str | None, split: str, seconds: float) -> None:
    metadata = read_metadata(reaching.ensure_dataset() if path is None else path)
    fields = [field for field in list_fields(metadata.features) if field.is_step]
    keys = [trees.join(field.path) for field in fields]
    cameras = [key for key, field in zip(keys, fields, strict=True) if field.encoding]
    episodes = DLataset.from_rlds(metadata.folder, split, seed=0, keys=keys)

    reason = _native.reason_unused()
    print(f"Dataset:       {metadata.folder} ({len(episodes)} episodes in {split})")
    print(f"Image kernels: {'native' if reason is None else f'TensorFlow twins ({reason})'}")
    print(f"Cameras:       {', '.join(cameras) or 'none'}", flush=True)

    frames = episodes.flatten().repeat().shuffle(1000, seed=0)
    if cameras:
        frames = frames.frame_map(
            lambda frame: transforms.process_images(
                frame, lambda key, _: key in cameras, size=_SIZE, augment=OPENVLA_AUGMENTATION
            )
        )
    work = f", as {_SIZE[0]}x{_SIZE[1]} with OpenVLA's augmentation" if cameras else ""
    rate = frames_per_second(frames.batch(_BATCH).iterator(prefetch=2), _BATCH, seconds)
    print(f"Speed:         {rate:,.0f} frames/s in batches of {_BATCH}{work}")
