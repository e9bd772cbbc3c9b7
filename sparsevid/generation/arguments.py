"""Turns generation options into the arguments of one pipeline class's call."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from PIL import ImageOps

from ..recipes.options import Generation
from .blueprint import Blueprint
from .inputs import read_image, read_references, read_video, size_like
from .sizes import check_fits_memory

# HunyuanVideo ignores a negative prompt unless true guidance is on.
NEGATIVE_PROMPT_CFG = 2.0
SOUND_FRAME_RATE = 24  # of the pipelines that make sound, and take no frame rate
_SIDES = ("height", "width")
_ARGUMENT_OF = {
    "height": "height",
    "width": "width",
    "frames": "num_frames",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "guidance_2": "guidance_scale_2",
    "true_cfg": "true_cfg_scale",
    "negative_prompt": "negative_prompt",
    "image": "image",
    "last_image": "last_image",
    "pose_video": "pose_video",
    "face_video": "face_video",
    "video": "video",
    "reference": "references",
    "strength": "strength",
}
_LOADERS = {
    **dict.fromkeys(("image", "last_image"), read_image),
    **dict.fromkeys(("pose_video", "face_video", "video"), read_video),
}
# Frames of --video that are used unless --frames says otherwise: the length that each model was trained on.
_VIDEO_FRAMES = {"WanVideoToVideoPipeline": 81, "CogVideoXVideoToVideoPipeline": 49}


def call_arguments(blueprint: Blueprint, generation: Generation) -> dict[str, Any]:
    """Raises ValueError for an option that the pipeline lacks or needs, before any weights are loaded."""
    parameters, name = blueprint.parameters, blueprint.name
    argument_of = dict(_ARGUMENT_OF)
    if "reference_images" in parameters:
        argument_of["image"] = "reference_images"
    if "mask_video" in parameters:  # EasyAnimate takes its images as a masked video, made below
        del argument_of["image"], argument_of["last_image"]
    if "segment_frame_length" in parameters:
        argument_of["frames"] = "segment_frame_length"
    if blueprint.has_guider:
        del argument_of["guidance"]  # `adapt_to_pipeline` hands it to the guider
    if name in _VIDEO_FRAMES:
        del argument_of["frames"]
    if generation.video is not None and name not in _VIDEO_FRAMES:
        raise ValueError(f"{name} does not take --video")
    if generation.video is None and (name in _VIDEO_FRAMES or generation.strength is not None):
        raise ValueError(f"{name if generation.strength is None else '--strength'} needs --video")
    arguments: dict[str, Any] = {}
    loaders: dict[str, Any] = {**_LOADERS, "reference": functools.partial(read_references, blueprint.pipeline_class)}
    for option, argument in argument_of.items():
        value, flag = getattr(generation, option), "--" + option.replace("_", "-")
        if value is None and argument in parameters and parameters[argument].default is inspect.Parameter.empty:
            raise ValueError(f"{name} needs {flag}")
        if value is not None and argument not in parameters:
            raise ValueError(f"{name} does not take {flag}{' with --reference' * ('references' in parameters)}")
        if value is not None:
            arguments[argument] = loaders[option](value) if option in loaders else value
    if generation.video is not None:
        frames = min(len(arguments["video"]), generation.frames or _VIDEO_FRAMES[name])
        arguments["video"] = arguments["video"][: (frames - 1) // 4 * 4 + 1]  # as their VAEs need
    _keep_the_inputs_shape(arguments, blueprint, generation)
    check_fits_memory(generation.frames or 1, *(_or_default(side, arguments, parameters) or 480 for side in _SIDES))
    if "mask_video" in parameters:
        size = (arguments.get(key, parameters[key].default) for key in ("num_frames", "height", "width"))
        arguments["video"], arguments["mask_video"] = _masked_video(generation, *size)
    if name.startswith("EasyAnimate"):  # its own default, None, crashes it
        arguments.setdefault("negative_prompt", "")
    if generation.fps is not None:
        arguments |= _frame_rate(blueprint, generation.fps)
    return arguments


def _frame_rate(blueprint: Blueprint, fps: float) -> dict[str, float]:
    """For the pipelines whose video or sound depends on it."""
    if "frame_rate" in blueprint.parameters:
        return {"frame_rate": fps}
    if "fps" in blueprint.parameters and (blueprint.is_modular or blueprint.name.startswith("Cosmos3")):
        return {"fps": fps}
    if "audio_vae" in blueprint.classes and fps != SOUND_FRAME_RATE:
        raise ValueError(f"{blueprint.name} makes its sound for {SOUND_FRAME_RATE} frames a second, not --fps {fps:g}")
    return {}


def _or_default(name: str, arguments: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]) -> Any:
    return arguments.get(name, parameters[name].default if name in parameters else None)


def _keep_the_inputs_shape(arguments: dict[str, Any], blueprint: Blueprint, generation: Generation) -> None:
    """Pipelines stretch a picture to their size. So unless both sides are given, the size follows the picture."""
    parameters = blueprint.parameters
    if "reference_images" in parameters or "pose_video" in parameters:  # these fit their pictures themselves
        return
    picture = arguments["video"][0] if "video" in arguments else arguments.get("image", arguments.get("last_image"))
    if picture is None and generation.image:  # EasyAnimate's is not among the arguments
        picture = read_image(generation.image)
    defaults = [_or_default(side, {}, parameters) for side in _SIDES]
    # With no size at all, a modular pipeline that has no default takes the picture's shape itself.
    if picture and (all(defaults) or (blueprint.is_modular and (generation.area or arguments.keys() & _SIDES))):
        area = generation.area or (defaults[0] or 0) * (defaults[1] or 0)
        arguments["height"], arguments["width"] = size_like(picture, area, generation.height, generation.width)


def _crop_inputs(pipe: Any, arguments: dict[str, Any]) -> None:
    """CogVideoX has one size for each checkpoint, so its pictures are cropped to that."""
    config, scale = pipe.transformer.config, pipe.vae_scale_factor_spatial
    size = arguments.get("width", config.sample_width * scale), arguments.get("height", config.sample_height * scale)
    if "image" in arguments:
        arguments["image"] = ImageOps.fit(arguments["image"], size)
    if "video" in arguments:
        arguments["video"] = [ImageOps.fit(frame, size) for frame in arguments["video"]]


def _masked_video(generation: Generation, frames: int, height: int, width: int) -> tuple[Any, Any]:
    from diffusers.pipelines.easyanimate.pipeline_easyanimate_inpaint import get_image_to_video_latent

    if generation.image is None:
        raise ValueError("EasyAnimateInpaintPipeline needs --image")
    last = None if generation.last_image is None else read_image(generation.last_image)
    return get_image_to_video_latent(read_image(generation.image), last, frames, (height, width))


def adapt_to_pipeline(pipe: Any, blueprint: Blueprint, generation: Generation, arguments: dict[str, Any]) -> None:
    """Make the options take effect on pipelines that would ignore them."""
    if type(pipe).__name__.startswith("CogVideoX"):
        _crop_inputs(pipe, arguments)
    parameters = blueprint.parameters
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
