"""Hypothesis strategies for prompts and sampling options."""

from hypothesis import strategies as st

from tests.generation.models import ALPHABET

prompts = st.sampled_from(["a", "abc"]) | st.text(ALPHABET, min_size=1, max_size=30)
prompt_lists = st.lists(prompts, min_size=1, max_size=4)
sampling_options = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 30)},
    optional={
        "temperature": st.sampled_from([0, 0.7, 2]),
        "top_k": st.integers(1, 12),
        "top_p": st.floats(0.3, 1),
        "min_p": st.floats(0, 0.3),
        "repetition_penalty": st.floats(0.8, 3),
    },
)
