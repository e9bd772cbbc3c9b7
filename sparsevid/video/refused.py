"""diffusers' video models that have no row, and why."""

_OWN_SPARSITY = "it was trained with a sparse attention of its own, which it always uses"
_IMAGES = "it edits still images"
_FACTORISED = "it attends within each frame and along time, never over the whole video"

REFUSED = {
    "AnyFlowFARTransformer3DModel": "it is causal, and attends chunk by chunk under a block mask or to a cache",
    "JoyImageEditPlusTransformer3DModel": _IMAGES,
    "JoyImageEditTransformer3DModel": _IMAGES,
    "Kandinsky6SRTransformer3DModel": _OWN_SPARSITY,
    "LatteTransformer3DModel": _FACTORISED,
    "SanaVideoTransformer3DModel": "its attention is linear, with no softmax to make sparse",
    "SanaWMLTX2RefinerTransformer3DModel": "it attends a few frames at a time, to a short cache",
    "SanaWMTransformer3DModel": "three of its four layers attend linearly, and none has a processor to wrap",
    "TransformerTemporalModel": "it attends along time alone",
}
