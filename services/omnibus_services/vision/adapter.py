"""Runs a diffusers pipeline whole. What it can do is read from its signature, so no model needs code here."""

import inspect
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.frames import End, Frame, Image, Progress, Usage
from omnibus.protocol.requests.image import ImageRequest
from omnibus_services.engine.loading.device import check_finite, choose_placement, make_generator
from omnibus_services.engine.loading.diffusers_loader import load_pipeline
from omnibus_services.runtime.jobs import Call, Job, Reporting
from omnibus_services.spec import ModelSpec, loading
from omnibus_services.vision.files import Options, fetch
from omnibus_services.vision.limits import Limits
from omnibus_services.vision.loras import Loras

# The fields that go to the pipeline under their own names.
_SETTINGS = ("negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale")


class ImageAdapter:
    def __init__(self, pipeline: Any, loras: Loras, max_pixels: int) -> None:
        self._pipeline = pipeline
        self._loras = loras
        self._schedule = pipeline.scheduler
        self._defaults = {name: p.default for name, p in inspect.signature(pipeline).parameters.items()}
        if hasattr(getattr(pipeline, "vae", None), "use_slicing"):
            pipeline.vae.enable_slicing()  # decoding takes the most memory, so one picture at a time
        # The warm-up also shows the model's own size, which each pipeline works out in its own way.
        callback = self._callback(2, lambda _: None)
        warm_up = pipeline(prompt="A cat", num_inference_steps=2, output_type="np", **callback)
        height, width, _ = warm_up.images[0].shape
        self._limits = Limits.of(pipeline, (width, height), max_pixels)
        self.capabilities = asdict(self._limits) | {"loras": loras.names}

    def check(self, request: ImageRequest) -> None:
        """Refuse what the model cannot do, before the request queues."""
        self._limits.check(request)
        if request.lora:
            self._loras.find(request.lora)
        lacking = [name for name in _SETTINGS if name not in self._defaults]
        lacking += ["layers", "extra_params"] + ([] if self._shift_key() else ["flow_shift"])
        for name in lacking:
            if getattr(request, name) not in (None, "", {}):
                raise unsupported_field(name, "This model does not take it. Leave the field out.")

    def paint(self, request: ImageRequest) -> Job:
        yield (yield Call(Reporting(self._paint), request))

    def _paint(self, request: ImageRequest, report: Callable[[Frame], None]) -> End:
        self._loras.choose(request.lora)
        schedule = self._schedule
        if request.flow_shift and (key := self._shift_key()):
            schedule = schedule.from_config(schedule.config, **{key: request.flow_shift})
        self._pipeline.scheduler = schedule
        settings = request.model_dump(include=set(_SETTINGS) & self._defaults.keys(), exclude_none=True)
        if request.sides:
            settings["width"], settings["height"] = request.sides
            if "max_area" in self._defaults:  # to which the pipeline would scale the picture
                settings["max_area"] = math.prod(request.sides)
        steps = request.num_inference_steps or self._defaults["num_inference_steps"]
        output = self._pipeline(
            prompt=request.prompt,
            num_images_per_prompt=request.n,
            generator=make_generator(request.seed),
            output_type="np",
            **settings,
            **self._callback(steps, report),
        )
        if any(getattr(output, "nsfw_content_detected", None) or ()):  # it would come out black
            raise invalid_field(
                "prompt", "The model's safety checker withheld a picture. Change this or `seed`."
            )
        pictures = np.rint(check_finite(output.images) * 255).astype(np.uint8)
        if request.sides not in (None, made := (pictures.shape[2], pictures.shape[1])):
            raise invalid_field("size", "This model cannot make it. The nearest is {}x{}.".format(*made))
        for index, pixels in enumerate(pictures):
            report(Image(index=index, pixels=pixels))
        return self._end(request.prompt)

    def _callback(self, steps: int | None, report: Callable[[Frame], None]) -> dict[str, Any]:
        """Reporting a step is also what stops the pipeline, once its request is cancelled."""
        reported = 0

        def after_call(index: int) -> dict[str, Any]:
            nonlocal reported
            calls = len(self._pipeline.scheduler.timesteps)  # some solvers make more calls than steps
            total = steps or calls
            if (step := min((index + 1) * total // calls, total)) > reported:
                reported = step
                report(Progress(step=step, total=total))
            return {}

        if "callback_on_step_end" in self._defaults:
            return {"callback_on_step_end": lambda _, index, *rest: after_call(index)}
        order = self._schedule.order  # the older callback counts steps, of this many calls each
        return {"callback": lambda index, *_: after_call((index + 1) * order - 1)}

    def _shift_key(self) -> str | None:
        config = self._schedule.config
        if config.get("use_dynamic_shifting"):  # the pipeline then shifts by the picture's size
            return None
        return "flow_shift" if config.get("use_flow_sigmas") else "shift" if "shift" in config else None

    def _end(self, prompt: str) -> End:
        """Pipelines cut a long prompt without a word, so this tells the caller what was read of it."""
        tokenizers = [
            part for name, part in sorted(self._pipeline.components.items()) if part and "tokenizer" in name
        ]
        if not tokenizers:
            return End()
        tokenizer = tokenizers[-1]  # of several, the last reads the most
        limit = self._defaults.get("max_sequence_length") or tokenizer.model_max_length
        tokens = len(tokenizer(prompt).input_ids)
        if tokens <= limit:
            return End(usage=Usage(input_tokens=tokens))
        read = tokenizer(prompt, truncation=True, max_length=limit).input_ids
        result = {"revised_prompt": tokenizer.decode(read, skip_special_tokens=True)}
        return End(usage=Usage(input_tokens=limit), result=result)


def load(spec: ModelSpec) -> ImageAdapter:
    options, placement = (
        Options.model_validate(spec.options),
        choose_placement(spec, gpu_dtype=torch.bfloat16),
    )
    pipeline = load_pipeline(spec.source, placement, options.variant)
    loras = Loras(pipeline, options.loras, fetch(spec))
    with loading(Path(spec.source), "a text-to-image pipeline"):
        return ImageAdapter(pipeline, loras, options.max_pixels)
