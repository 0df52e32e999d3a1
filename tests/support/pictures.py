"""Pictures that tests draw, and SmolVLM in two sizes: the real one, and a tiny random one that transformers writes."""

import base64
import io
import json
import shutil

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.settings import ModelConfig

from .checkpoints import TINY

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def noise(width, height, seed=0):
    """Coarse, so that it survives scaling, and no two tiles are alike."""
    cells = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC)


def sign(word, colour, size=(800, 200)):
    picture = Image.new("RGB", size, "white")
    font = ImageFont.load_default(min(size) // 2)
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), word, colour, font, anchor="mm")
    return picture


def saved(picture, form="PNG", **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*pieces, **options):
    """A user's message of texts and image files."""
    parts = [
        {"type": "text", "text": piece}
        if isinstance(piece, str)
        else {"type": "image_url", "image_url": {"url": data_url(piece), **options}}
        for piece in pieces
    ]
    return {"role": "user", "content": parts}


def their_inputs(processor, messages, **options):
    """What transformers' processor makes of OpenAI messages."""

    def upright(url):
        return ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))

    def parts(content):
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def converted(part):
        return part if part["type"] == "text" else {"type": "image"}

    urls = [part["image_url"]["url"] for m in messages for part in parts(m["content"]) if part["type"] != "text"]
    chat = [message | {"content": [*map(converted, parts(message["content"]))]} for message in messages]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=text, images=[*map(upright, urls)] or None, return_tensors="pt", **options)


def their_processor(model):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(model, backend="pil")


def write_tiny_smolvlm(folder, patch=8, **text):
    """Its tiles are 64 pixels, three along a picture's longer side, and by default 16 tokens."""
    import torch
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    source = Checkpoint.open(ModelConfig(model=SMOLVLM))
    vision = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
    config = Idefics3Config(
        text_config=TINY | dict(model_type="llama", vocab_size=source.vocab_size, pad_token_id=2) | text,
        vision_config=vision | dict(image_size=64, patch_size=patch),
        image_token_id=source.read_json("config.json")["image_token_id"],
        pad_token_id=2,
        scale_factor=2,
    )
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config)
    for parameter in model.parameters():  # as they start, the tower's weights would hardly show in the result
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(source.folder / name, folder)
    (folder / "chat_template.jinja").write_text(source.read_json("tokenizer_config.json")["chat_template"])
    sizes = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}, "image_mean": [0.4, 0.5, 0.6]}
    tokens = {"image_seq_len": (32 // patch) ** 2}
    for name, changes in {"preprocessor_config.json": sizes, "processor_config.json": tokens}.items():
        (folder / name).write_text(json.dumps(source.read_json(name) | changes))
    return folder
