"""Turns generation options into the arguments of one pipeline class's call."""

import inspect
from collections.abc import Mapping
from typing import Any

from diffusers.utils import load_image, load_video

from ..recipes.options import Generation

# HunyuanVideo ignores a negative prompt unless true guidance is on.
NEGATIVE_PROMPT_CFG = 2.0
_ARGUMENT_OF = {
    "height": "height",
    "width": "width",
    "frames": "num_frames",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "true_cfg": "true_cfg_scale",
    "negative_prompt": "negative_prompt",
    "image": "image",
    "last_image": "last_image",
    "pose_video": "pose_video",
    "face_video": "face_video",
}
_LOADERS = {"image": load_image, "last_image": load_image, "pose_video": load_video, "face_video": load_video}


def call_parameters(pipeline_class: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline_class.__call__).parameters


def call_arguments(pipeline_class: Any, generation: Generation) -> dict[str, Any]:
    """Raises ValueError for an option that the pipeline lacks or needs, before any weights are loaded."""
    parameters, name = call_parameters(pipeline_class), pipeline_class.__name__
    argument_of = dict(_ARGUMENT_OF)
    if "reference_images" in parameters:
        argument_of["image"] = "reference_images"
    if "mask_video" in parameters:  # EasyAnimate takes its images as a masked video, made below
        del argument_of["image"], argument_of["last_image"]
    if "segment_frame_length" in parameters:
        argument_of["frames"] = "segment_frame_length"
    if "guider" in inspect.signature(pipeline_class.__init__).parameters:
        del argument_of["guidance"]  # `adapt_to_pipeline` hands it to the guider
    arguments = {}
    for option, argument in argument_of.items():
        value, flag = getattr(generation, option), "--" + option.replace("_", "-")
        if value is None and argument in parameters and parameters[argument].default is inspect.Parameter.empty:
            raise ValueError(f"{name} needs {flag}")
        if value is not None and argument not in parameters:
            raise ValueError(f"{name} does not take {flag}")
        if value is not None:
            arguments[argument] = _LOADERS[option](value) if option in _LOADERS else value
    if "mask_video" in parameters:
        size = (arguments.get(key, parameters[key].default) for key in ("num_frames", "height", "width"))
        arguments["video"], arguments["mask_video"] = _masked_video(generation, *size)
    if name.startswith("EasyAnimate"):  # its own default, None, crashes it
        arguments.setdefault("negative_prompt", "")
    if "frame_rate" in parameters and generation.fps is not None:
        arguments["frame_rate"] = generation.fps
    return arguments


def _masked_video(generation: Generation, frames: int, height: int, width: int) -> tuple[Any, Any]:
    from diffusers.pipelines.easyanimate.pipeline_easyanimate_inpaint import get_image_to_video_latent

    if generation.image is None:
        raise ValueError("EasyAnimateInpaintPipeline needs --image")
    last = None if generation.last_image is None else load_image(generation.last_image)
    return get_image_to_video_latent(load_image(generation.image), last, frames, (height, width))


def adapt_to_pipeline(pipe: Any, generation: Generation, arguments: dict[str, Any]) -> None:
    """Make guidance and the negative prompt take effect on pipelines that would ignore them."""
    parameters = call_parameters(type(pipe))
    if generation.guidance is not None and "guidance_scale" not in parameters:
        pipe.guider = pipe.guider.new(guidance_scale=generation.guidance)
    if "true_cfg_scale" not in parameters:
        return
    if generation.guidance is not None and not pipe.transformer.config.guidance_embeds:
        arguments.setdefault("true_cfg_scale", generation.guidance)
    if generation.negative_prompt is not None and parameters["true_cfg_scale"].default <= 1:
        arguments.setdefault("true_cfg_scale", NEGATIVE_PROMPT_CFG)
    if "true_cfg_scale" in arguments:
        arguments.setdefault("negative_prompt", "")
