import msgspec
import pytest

from splitserve.engine.protocol.messages import MAX_FRAME_BYTES, Logprob, Output, Report, Start
from splitserve.engine.protocol.request import MAX_LOGPROBS
from splitserve.server.errors import ApiError
from splitserve.server.processing.task import MAX_PROMPT_LOGPROBS


@pytest.mark.parametrize("top", [0, 1, MAX_LOGPROBS])
def test_the_scores_of_the_longest_prompt_that_is_admitted_fit_a_frame(offline, top):
    def request(length):
        return offline("smol").request(context=1 << 21, prompt=[5] * length, echo=True, logprobs=top, max_tokens=0)

    longest = MAX_PROMPT_LOGPROBS // (top + 1)
    scores = [Logprob(-0.1, [2**31 - 1] * top, [-0.1] * top)] * len(request(longest).prompt)
    assert (
        len(msgspec.msgpack.encode(Report([Output(0, 0, [], start=Start(0, 0, 0, 0, scores))]))) < MAX_FRAME_BYTES / 4
    )
    with pytest.raises(ApiError, match="the limit is"):
        request(longest + 1)
