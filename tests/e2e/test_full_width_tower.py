"""Qwen3.5's largest vision tower against transformers, before the tiny model's decoder.

On the CPU, where torch and transformers are installed, two layers and a small image stand in.
"""

import io
import shutil
import tempfile
from pathlib import Path

import pytest

from recorded import VISION, assert_within_tolerance, gap, values

TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
TOWER |= {"num_position_embeddings": 2304}
SIZES = {"shortest_edge": 65_536, "longest_edge": 16_777_216}


def make_png(size):
    import numpy
    from PIL import Image

    blotches = numpy.random.default_rng(0).integers(0, 256, (size[1] // 6, size[0] // 6, 3))
    image, file = Image.fromarray(blotches.astype("uint8")).resize(size), io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return image, file.getvalue()


def write_model(folder, depth, device):
    """Returns the model in fp32, and its image processor."""
    import torch
    import transformers

    from full_width import QUERY_KEY_GAIN, set_dtype

    source = VISION / "qwen3.5"
    tiny = transformers.AutoModelForImageTextToText.from_pretrained(source).state_dict()
    config = transformers.AutoConfig.from_pretrained(source)
    config.vision_config.update(TOWER | {"depth": depth})
    config.text_config.max_position_embeddings = 4096
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    set_dtype(model, torch.bfloat16)
    for name, tensor in model.state_dict().items():
        noise = torch.randn_like(tensor)
        if "visual" not in name:
            tensor.copy_(tiny[name])
        elif name.endswith("bias") or "pos_embed" in name:
            tensor.copy_(0.2 * noise)
        elif tensor.ndim == 1:
            tensor.copy_(1 + 0.2 * noise)
        else:
            tensor.copy_(noise * noise[0].numel() ** -0.5)
        if name.endswith("qkv.weight"):
            tensor[: len(tensor) // 3 * 2] *= QUERY_KEY_GAIN
    model.save_pretrained(folder)
    set_dtype(model, torch.float32)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(source / name, folder)
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=16, size=SIZES)
    processor.save_pretrained(folder)
    return model, processor


def score(model, ids, pixels):
    import torch

    ids = torch.tensor([ids], device=model.device)
    is_image = (ids == model.config.image_token_id).long()
    with torch.no_grad():
        logits = model(input_ids=ids, mm_token_type_ids=is_image, **pixels.to(model.device)).logits
    return logits[0, :-1].float().log_softmax(1).gather(1, ids[0, 1:, None]).flatten().tolist()


@pytest.mark.large(among="test_full_width")
def test_full_width_tower(serve, device):
    torch = pytest.importorskip("torch", reason="needs a GPU, or `scripts/setup torch`")
    from full_width import set_dtype

    image, png = make_png((480, 270) if device == "cpu" else (1920, 1080))
    chat = {"messages": [{"role": "user", "parts": [{"image": png}, {"text": "What is it?"}]}]}
    with tempfile.TemporaryDirectory() as folder:
        model, processor = write_model(Path(folder), 2 if device == "cpu" else 27, device)
        with serve(Path(folder)) as server:
            prompt = list(server.call("Tokenize", chat=chat).token_ids)
            scoring = {"logprobs": True, "prompt_logprobs": True, "temperature": 0}
            answer = server.generate(chat=chat, max_tokens=8, ignore_eos=True, **scoring)

    # A placeholder that the model generates would count as a token of the image.
    generated = list(answer.token_ids)
    assert model.config.image_token_id not in generated
    pixels = processor(images=[image], return_tensors="pt")
    exact = score(model, prompt + generated, pixels)
    set_dtype(model, torch.bfloat16)
    rounded = score(model, prompt + generated, pixels)
    ours = values(answer.prompt_logprobs) + values(answer.logprobs)
    assert_within_tolerance(ours, exact, gap(rounded, exact))
