"""The contents of features.json, in the form that every supported TFDS reads."""

from typing import Any

from dlimp._core.key_names import METADATA
from dlimp._writing.fields import Field, Fields


def describe(fields: Fields) -> dict[str, Any]:
    steps = {f.path: f for f in fields.values() if f.path[0] != METADATA}
    metadata = {f.path[1:]: f for f in fields.values() if f.path[0] == METADATA}
    sequence = {"feature": _dict_of(_children(steps)), "length": "-1"}
    return _dict_of(
        {**_children(metadata), "steps": _feature("dataset_feature.Dataset", sequence=sequence)}
    )


def _children(fields: dict[tuple[str, ...], Field]) -> dict[str, Any]:
    children = {}
    for name in sorted({path[0] for path in fields}):
        below = {path[1:]: field for path, field in fields.items() if path[0] == name}
        children[name] = _leaf(below[()]) if () in below else _dict_of(_children(below))
    return children


def _dict_of(children: dict[str, Any]) -> dict[str, Any]:
    return _feature("features_dict.FeaturesDict", featuresDict={"features": children})


def _leaf(field: Field) -> dict[str, Any]:
    if field.kind == "image" and not field.has_gaps:
        image = {**_typed(field.dtype, field.shape), "encodingFormat": field.image_format}
        return _feature("image_feature.Image", image=image)
    if field.kind == "image":
        # TFDS fails to decode "" as an Image. The wording is fixed, so that readers can parse it.
        description = f'Encoded {field}, or "" where there is none.'
        return {**_tensor("string", ()), "description": description}
    if field.dtype == "string" and not field.shape:
        return _feature("text_feature.Text", text={})
    return _tensor(field.dtype, field.shape)


def _tensor(dtype: str, shape: tuple[int, ...]) -> dict[str, Any]:
    encoding = "bytes" if dtype == "float64" else "none"
    return _feature("tensor_feature.Tensor", tensor={**_typed(dtype, shape), "encoding": encoding})


def _typed(dtype: str, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"shape": {"dimensions": [str(side) for side in shape]}, "dtype": dtype}


def _feature(class_name: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{class_name}", **content}
