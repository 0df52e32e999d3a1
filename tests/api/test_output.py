"""From token ids to text: characters, stop strings and thoughts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from support.api import Offline, user
from support.chat_models import write_sentencepiece

quick = settings(max_examples=150, derandomize=True, deadline=None)
HI = [user("Hi")]


@pytest.fixture(scope="module", params=["byte-level", "prepend", "metaspace"])
def model(request, offline, tmp_path_factory):
    if request.param == "byte-level":
        return offline("smol")
    return Offline(write_sentencepiece(tmp_path_factory.mktemp("spm"), request.param == "metaspace"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_file(str(model.checkpoint.folder / "tokenizer.json"))


@quick
@given(text=st.text("the 안녕하세요😀👩‍👧é\n\t", min_size=1), step=st.integers(1, 5))
def test_text_is_what_the_tokenizer_decodes(model, tokenizer, text, step):
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    assert model.read(model.job(messages=HI), tokens, step=step).text() == tokenizer.decode(tokens)


def test_a_reply_cut_inside_a_character_has_no_broken_one(model):
    text = "안녕 😀 세계"
    tokens, job = model.encode(text), model.job(messages=HI)
    replies = [model.read(job, tokens[:length], "length").text() for length in range(1, len(tokens) + 1)]
    assert all(text.startswith(reply) for reply in replies)
    assert len(set(replies)) < len(replies), "no character was split across tokens"


def test_a_completion_keeps_its_leading_space(model):
    prompt, both = model.encode("Hello"), model.encode("Hello there")
    assert model.read(model.job(prompt="Hello"), both[len(prompt) :]).text() == " there"


@quick
@given(
    words=st.lists(st.text("ab é", min_size=1, max_size=3), min_size=1),
    stops=st.lists(st.text("ab é", min_size=1, max_size=5), min_size=1, max_size=6),
    step=st.integers(1, 4),
)
def test_a_reply_ends_before_the_first_stop_string(offline, words, stops, step):
    model, text = offline("smol"), "".join(words)
    tokens = [token for word in words for token in model.encode(word)]
    choice = model.read(model.job(prompt="x", stop=stops), tokens, "length", step)
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    if end is None:
        assert (choice.text(), choice.ending) == (text, "length")
    else:
        assert (choice.text() + choice.stop, choice.ending) == (text[:end], "stop")
        assert not any(stop in model.decode(choice.tokens[:-1]) for stop in stops)


@pytest.mark.parametrize(
    ("reply", "fields", "text"),
    [
        ("one two three four", {"stop": "o three f"}, "one tw"),
        ("one two three four", {"stop": " three", "include_stop_str_in_output": True}, "one two three"),
        ("one. two. three.", {"stop": ".", "min_tokens": 3}, "one. two"),
        ("one two", {"stop": [""]}, "one two"),
        ("one<|endoftext|> two<|im_end|>", {}, "one two"),
        ("one<|endoftext|> two<|im_end|>", {"skip_special_tokens": False}, "one<|endoftext|> two"),
        ("one.", {"stop_token_ids": [30]}, "one"),
        ("one.", {"stop_token_ids": [30], "include_stop_str_in_output": True}, "one."),
    ],
)
def test_stop_options(offline, reply, fields, text):
    model = offline("smol")
    assert model.read(model.job(prompt="x", **fields), model.encode(reply)).text() == text


@pytest.mark.parametrize(
    ("reply", "fields", "thought", "text"),
    [
        ("<think>\nHm.</think>\n\nYes", {}, "Hm.", "Yes"),
        ("Hm.</think>\n\nYes", {"enable_thinking": True}, "Hm.", "Yes"),
        ("Hm, never done", {"enable_thinking": True}, "Hm, never done", ""),
        ("Yes <think>no</think>", {}, "", "Yes <think>no</think>"),
        ("<think>A. B</think>C. D", {"stop": "."}, "A. B", "C"),
    ],
)
def test_a_chat_splits_off_its_thought(offline, reply, fields, thought, text):
    model = offline("hermes")
    choice = model.read(model.job(messages=HI, **fields), model.encode(reply))
    assert (choice.text("thought"), choice.text()) == (thought, text)


def test_a_completion_keeps_its_thought_in_the_text(offline):
    model, reply = offline("hermes"), "<think>\nHm.</think>\n\nYes"
    assert model.read(model.job(prompt="x"), model.encode(reply)).text() == reply
