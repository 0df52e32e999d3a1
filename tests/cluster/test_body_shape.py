import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.server.errors import ApiError
from splitserve.server.middleware.body import MAX_CONTAINERS, MAX_DEPTH, check_shape

texts = st.text('[]{}"\\é,', max_size=12)
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=12
)


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@settings(derandomize=True, deadline=None, max_examples=200)
@given(values, texts, st.booleans())
def test_the_depth_limit_is_exact_whatever_strings_hold(value, text, escape):
    for _ in range(MAX_DEPTH - depth(value)):
        value = {text: value}
    check_shape(json.dumps(value, ensure_ascii=escape).encode())
    with pytest.raises(ApiError, match="nested"):
        check_shape(json.dumps([text, value], ensure_ascii=escape).encode())


def test_only_real_containers_count():
    check_shape(json.dumps(["[{"] * 5 * MAX_CONTAINERS).encode())
    check_shape(json.dumps([["["]] * (MAX_CONTAINERS - 1)).encode())
    with pytest.raises(ApiError, match="arrays and objects"):
        check_shape(json.dumps([["["]] * MAX_CONTAINERS).encode())
