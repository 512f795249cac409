from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions.submission import GenerationParams
from modelyard_checker.lengths import for_profile, for_score, for_stress
from tests.support import samples

THINKS = {"prompt_format": "chat_template", "chat_template": ChatTemplate(source="", reasoning_format="think")}
LENGTH = st.integers(2, 9000)


def lengths(params, **fields):
    uploaded = samples.uploaded(generation_params=params, **fields)
    asked = [for_stress(uploaded, 20), for_profile(uploaded), for_score(uploaded)]
    return [(one.max_input_tokens, one.max_output_tokens) for one in asked]


def test_only_limits_and_reasoning_are_shortened():
    apart = GenerationParams(max_input_tokens=4000, max_output_tokens=3000)
    assert lengths(apart) == [(4000, 3000)] * 3
    assert lengths(apart, **THINKS) == [(4000, 64), (4000, 3000), (4000, 3000)]
    shared = GenerationParams(max_input_tokens=8192, max_output_tokens=8192, max_context_tokens=8192)
    assert lengths(shared) == [(1044, 64), (1024, 64), (7936, 256)]
    assert lengths(shared, **THINKS)[2] == (6144, 2048)


@given(LENGTH, LENGTH, LENGTH)
def test_a_request_of_the_profile_fits_the_context(most_in, most_out, context):
    own = GenerationParams(max_input_tokens=most_in, max_output_tokens=most_out, max_context_tokens=context)
    prompt, reply = lengths(own)[1]
    assert 0 < prompt < prompt + reply <= own.context_length
