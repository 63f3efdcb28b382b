"""Runs a whole diffusers pipeline. Its signature shows what it supports, so no model needs code here."""

import inspect
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.frames import End, Frame, Image, Progress, Usage
from omnibus.protocol.requests.image import ImageRequest
from omnibus_services.engine.loading.device import check_finite, choose_placement, make_generator
from omnibus_services.engine.loading.diffusers_loader import load_pipeline
from omnibus_services.runtime.jobs import Call, Job, Reporting
from omnibus_services.spec import ModelSpec
from omnibus_services.vision.files import Options, fetch
from omnibus_services.vision.limits import Limits
from omnibus_services.vision.loras import Loras

# These request fields go to the pipeline under their own names.
_PIPELINE_FIELDS = ("negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale")


class ImageAdapter:
    def __init__(self, pipeline: Any, loras: Loras, max_pixels: int) -> None:
        self._pipeline = pipeline
        self._loras = loras
        self._noise_scheduler = pipeline.scheduler
        self._defaults = {
            name: param.default for name, param in inspect.signature(pipeline).parameters.items()
        }
        if hasattr(getattr(pipeline, "vae", None), "use_slicing"):
            # VAE decoding takes the most memory, so decode one image at a time.
            pipeline.vae.enable_slicing()
        # The warm-up also shows the model's own size, which each pipeline works out in its own way.
        callback = self._callback_argument(2, lambda _: None)
        warm_up = pipeline(prompt="A cat", num_inference_steps=2, output_type="np", **callback)
        height, width, _ = warm_up.images[0].shape
        self._limits = Limits.from_pipeline(pipeline, (width, height), max_pixels)
        self.capabilities = asdict(self._limits) | {"loras": loras.names}

    def check(self, request: ImageRequest) -> None:
        """Refuse what the model cannot do, before the request queues."""
        self._limits.check(request)
        if request.lora:
            self._loras.find(request.lora)
        # vLLM-Omni's clients send `true_cfg_scale` to every model, so one that has no use for it ignores it.
        unsupported = [name for name in _PIPELINE_FIELDS if name not in (*self._defaults, "true_cfg_scale")]
        unsupported += ["layers", "extra_params"] + ([] if self._shift_key() else ["flow_shift"])
        for name in unsupported:
            if getattr(request, name) not in (None, "", {}):
                raise unsupported_field(name, "This model does not take it. Leave the field out.")

    def generate(self, request: ImageRequest) -> Job:
        yield (yield Call(Reporting(self._run_pipeline), request))

    def _run_pipeline(self, request: ImageRequest, report: Callable[[Frame], None]) -> End:
        self._loras.activate(request.lora)
        noise_scheduler = self._noise_scheduler
        if request.flow_shift and (key := self._shift_key()):
            noise_scheduler = noise_scheduler.from_config(noise_scheduler.config, **{key: request.flow_shift})
        self._pipeline.scheduler = noise_scheduler
        arguments = request.model_dump(
            include=set(_PIPELINE_FIELDS) & self._defaults.keys(), exclude_none=True
        )
        if request.dimensions:
            arguments["width"], arguments["height"] = request.dimensions
            # The pipeline would otherwise scale the image to its default area.
            if "max_area" in self._defaults:
                arguments["max_area"] = math.prod(request.dimensions)
        steps = request.num_inference_steps or self._defaults["num_inference_steps"]
        output = self._pipeline(
            prompt=request.prompt,
            num_images_per_prompt=request.n,
            generator=make_generator(request.seed),
            output_type="np",
            **arguments,
            **self._callback_argument(steps, report),
        )
        if any(getattr(output, "nsfw_content_detected", None) or ()):  # The image would be black.
            raise invalid_field(
                "prompt", "The model's safety checker withheld an image. Change this or `seed`."
            )
        images = np.rint(check_finite(output.images) * 255).astype(np.uint8)
        if request.dimensions not in (None, actual_size := (images.shape[2], images.shape[1])):
            raise invalid_field(
                "size", "This model cannot make it. The nearest is {}x{}.".format(*actual_size)
            )
        for index, pixels in enumerate(images):
            report(Image(index=index, pixels=pixels))
        return self._end_frame(request.prompt)

    def _callback_argument(self, steps: int | None, report: Callable[[Frame], None]) -> dict[str, Any]:
        """Return the pipeline's callback argument. Reporting a step also stops a cancelled request."""
        reported = 0

        def after_call(index: int) -> dict[str, Any]:
            nonlocal reported
            # Some solvers make more calls than steps.
            calls = len(self._pipeline.scheduler.timesteps)
            total = steps or calls
            if (step := min((index + 1) * total // calls, total)) > reported:
                reported = step
                report(Progress(step=step, total=total))
            return {}

        if "callback_on_step_end" in self._defaults:
            return {"callback_on_step_end": lambda _, index, *rest: after_call(index)}
        # PixArt, DeepFloyd IF and Kandinsky 2.1 have only the older callback, which counts steps of `order`
        # calls each.
        order = self._noise_scheduler.order
        return {"callback": lambda index, *_: after_call((index + 1) * order - 1)}

    def _shift_key(self) -> str | None:
        config = self._noise_scheduler.config
        # The pipeline then derives the shift from the image's size.
        if config.get("use_dynamic_shifting"):
            return None
        return "flow_shift" if config.get("use_flow_sigmas") else "shift" if "shift" in config else None

    def _end_frame(self, prompt: str) -> End:
        """Build the `End`. Pipelines truncate a long prompt silently, so report the part that was used."""
        tokenizers = [
            part for name, part in sorted(self._pipeline.components.items()) if part and "tokenizer" in name
        ]
        if not tokenizers:
            return End()
        tokenizer = tokenizers[-1]  # Of several tokenizers, the last has the highest limit.
        limit = self._defaults.get("max_sequence_length") or tokenizer.model_max_length
        tokens = len(tokenizer(prompt).input_ids)
        if tokens <= limit:
            return End(usage=Usage(input_tokens=tokens))
        kept_ids = tokenizer(prompt, truncation=True, max_length=limit).input_ids
        result = {"revised_prompt": tokenizer.decode(kept_ids, skip_special_tokens=True)}
        return End(usage=Usage(input_tokens=limit), result=result)


def load(spec: ModelSpec) -> ImageAdapter:
    options = Options.model_validate(spec.options)
    placement = choose_placement(spec, gpu_dtype=torch.bfloat16)
    pipeline = load_pipeline(spec.source, placement, options.variant)
    loras = Loras(pipeline, options.loras, fetch(spec))
    return ImageAdapter(pipeline, loras, options.max_pixels)
