"""From a client's files to tokens and pixels, beside transformers' PIL processor."""

import hashlib
import random

import numpy as np
import pytest
from PIL import ExifTags, Image

from splitserve.engine.protocol import images as wire
from splitserve.engine.protocol.keys import BLOCK_SIZE, chain
from splitserve.engine.vision.pixels import cut, levels
from splitserve.server.errors import ApiError
from splitserve.server.processing import images as limits
from support.api import Offline, user
from support.pictures import SMOLVLM, asking, noise, saved, their_inputs, their_processor

PNG = saved(noise(90, 60))


def turned(form, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(noise(300, 90), form, exif=exif)


def translucent(mode="RGBA"):
    picture = noise(120, 100)
    picture.putalpha(noise(120, 100, seed=1).convert("L"))
    return picture.convert(mode)


FORMS = {
    "png": PNG,
    "progressive jpeg": saved(noise(333, 500), "JPEG", progressive=True),
    "jpeg with a depth map": saved(noise(200, 90), "MPO", save_all=True, append_images=[noise(50, 50)]),
    "webp": saved(noise(64, 64), "WEBP"),
    "animated gif": saved(noise(70, 50), "GIF", save_all=True, append_images=[noise(70, 50, seed=1)]),
    "rotated jpeg": turned("JPEG", 6),
    "mirrored jpeg": turned("JPEG", 7),
    "rotated png": turned("PNG", 8),
    "rotated webp": turned("WEBP", 3),
    "alpha png": saved(translucent()),
    "alpha webp": saved(translucent(), "WEBP"),
    "grey with alpha": saved(translucent("LA")),
    "palette with a clear colour": saved(noise(80, 80).quantize(8), transparency=3),
    "grey jpeg": saved(noise(100, 150).convert("L"), "JPEG"),
    "black and white": saved(noise(100, 150).convert("1")),
    "cmyk jpeg": saved(noise(150, 100).convert("CMYK"), "JPEG"),
    "one pixel": saved(noise(1, 1)),
    "one column": saved(noise(1, 900)),
}


@pytest.fixture(scope="module")
def theirs(tiny_vlm):
    return their_processor(tiny_vlm)


def assert_same_inputs(front, theirs, messages, **options):
    request, expected = front.request(messages=messages), their_inputs(theirs, messages, **options)
    assert request.prompt == expected.input_ids[0].tolist()
    tiling = front.processor.tiling
    tiles = np.array([tile for image in request.images for tile in cut(image, tiling)])
    pixels = levels(tiling)[np.arange(3), tiles].transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(pixels, expected.pixel_values[0].numpy())
    places = [start + i for image in request.images for start in image.starts for i in range(tiling.image_seq_len)]
    assert places == (expected.input_ids[0] == theirs.image_token_id).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_file_gives_transformers_tokens_and_pixels(front, theirs, form):
    assert_same_inputs(front, theirs, [asking(FORMS[form], "What is this?")])


def test_several_images_over_several_turns(front, theirs):
    first = asking("Compare ", PNG, FORMS["webp"], " with", FORMS["one column"])
    replies = [{"role": "assistant", "content": "They differ."}, user("Go on."), asking(PNG)]
    assert_same_inputs(front, theirs, [{"role": "system", "content": "Be brief."}, first, *replies])


def test_low_detail_is_one_tile(front, theirs):
    assert_same_inputs(front, theirs, [asking(PNG, "Well?", detail="low")], do_image_splitting=False)


def test_the_published_processor():
    front, theirs = Offline(SMOLVLM), their_processor(SMOLVLM)
    assert_same_inputs(front, theirs, [asking(turned("JPEG", 6), "What is this?")])
    assert front.request(messages=[user("Hi")]).prompt == their_inputs(theirs, [user("Hi")]).input_ids[0].tolist()


def test_random_sizes_give_transformers_grids(front, theirs):
    rng = random.Random(0)
    for _ in range(60):
        longer = rng.randint(3, 400)
        size = [longer, max(1, longer * rng.randint(1, 3) // 3 + rng.randint(-2, 2))]  # near where a row is added
        rng.shuffle(size)
        assert_same_inputs(front, theirs, [asking(saved(noise(*size), compress_level=0))])


def test_sixteen_bit_grey_keeps_its_shades(front):
    grey = noise(90, 60).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    plain, wide = front.request(messages=[asking(saved(grey), saved(deep))]).images
    np.testing.assert_array_equal(cut(plain, front.processor.tiling), cut(wide, front.processor.tiling))


def test_text_cannot_pose_as_an_image(front):
    token = front.processor.vocabulary.added_ids["<image>"]
    request = front.request(messages=[asking("<image><global-img>", PNG, "<image>")])
    assert request.prompt.count(token) == 16 * len(request.images[0].starts)
    with pytest.raises(ApiError, match="not valid JSON"):
        front.request(messages=[asking("\udc00", PNG)])


def test_keys_differ_from_an_images_first_block_on(front):
    def keys(data):
        request = front.request(messages=[asking("word " * 40, PNG, data, "Well?")])
        return request, list(chain(b"", request.prompt, request.images))

    (one, ours), (other, others) = keys(PNG), keys(saved(noise(90, 60, seed=1)))
    shared = one.images[1].starts[0] // BLOCK_SIZE
    assert one.prompt == other.prompt and ours[:shared] == others[:shared]
    assert not set(ours[shared:]) & set(others)
    for first in range(1, len(ours)):
        assert list(chain(ours[first - 1], one.prompt[first * BLOCK_SIZE :], one.images, first)) == ours[first:]


def test_truncation_drops_whole_images(tiny_vlm):
    front, files = Offline(tiny_vlm, truncate_prompt_tokens=True), [saved(noise(90, 60, seed)) for seed in range(3)]
    messages = [asking(files[0], "One."), {"role": "assistant", "content": "Yes."}, asking(*files[1:], "And these?")]
    token, counts = front.processor.vocabulary.added_ids["<image>"], set()
    for context in range(30, 480, 9):
        request = front.request(context=context, messages=messages, max_tokens=4)
        kept = files[len(files) - len(request.images) :]
        assert [image.digest for image in request.images] == [hashlib.sha256(file).digest() for file in kept]
        assert request.prompt.count(token) == len(kept) * 7 * 16 and len(request.prompt) < context
        counts.add(len(kept))
    assert counts == {0, 1, 2, 3}


def test_image_tokens_count_against_the_limits(front, tiny_vlm):
    job = front.job(messages=[asking(PNG)])
    assert job.prompt_tokens > 7 * 16
    with pytest.raises(ApiError, match=f"too long: {job.prompt_tokens} tokens"):
        Offline(tiny_vlm, input_max_tokens=job.prompt_tokens - 1).job(messages=[asking(PNG)])


def linking(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


REFUSED = {
    "not a PNG, JPEG": asking(saved(noise(9, 9), "TIFF")),
    "Image 2 cannot be used: it is damaged": asking(PNG, PNG[: len(PNG) // 2]),
    "it is 9000x9000": asking(saved(Image.new("1", (9000, 9000)))),
    "it is 40000x1": asking(saved(Image.new("1", (wire.MAX_SIDE + 7232, 1)))),
    "There are 65 images": asking(*[PNG] * 65),
    "not valid base64": linking("data:image/png;base64,@@@@"),
    "as in data:image/png": linking("data:image/png,raw"),
    "needs the image's URL": linking(""),
    "must start with data:": linking("cat.png"),
    "in the system role": asking(PNG) | {"role": "system"},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_bad_images_are_refused_with_their_cause(front, reason):
    with pytest.raises(ApiError, match=reason) as refusal:
        front.job(messages=[REFUSED[reason]])
    assert refusal.value.status == 400


def test_a_requests_total_pixels_and_bytes_are_bounded(front, monkeypatch):
    with pytest.raises(ApiError, match="bytes times n"):
        front.job(messages=[asking(PNG + bytes(1 << 20))], n=64)
    monkeypatch.setattr(limits, "MAX_TOTAL_PIXELS", 2 * 90 * 60)
    assert len(front.request(messages=[asking(PNG, PNG)]).images) == 2
    with pytest.raises(ApiError, match="pixels"):
        front.job(messages=[asking(PNG, PNG, PNG)])


def test_a_text_model_refuses_images_by_name(tiny_model):
    with pytest.raises(ApiError, match=r"takes only text.*`image_url`"):
        Offline(tiny_model).job(messages=[asking(PNG)])
