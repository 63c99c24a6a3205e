"""The model inside the package."""

from helpers.oracles import assert_close
from serving import serve

from minidsv4 import LLM, SamplingParams
from minidsv4.configs.hub import BUNDLED, locate
from training.corpus import distinct_trigrams
from training.topics import is_held_out

STORY = (
    "Once upon a time, there was a dog named Max. Max loved to play in the park with his friends. "
    * 4
)


def test_serve_without_a_model_tells_a_story_on_an_unseen_topic():
    assert (
        is_held_out("penguin")
        and sum(path.stat().st_size for path in locate(BUNDLED, []).iterdir()) < 12e6
    )
    with serve(
        "--num-speculative-tokens", 5, model=None, HF_HUB_OFFLINE="1", MINIDSV4_HOST="localhost"
    ) as server:
        assert server.url.startswith("http://localhost:")

        def ask(**more):
            messages = [{"role": "user", "content": "Tell me a short story about a penguin."}]
            answer = server.post(
                "/v1/chat/completions", model=BUNDLED, messages=messages, seed=1, **more
            )
            return answer["choices"][0]["message"]["content"], answer["choices"][0]["finish_reason"]

        story, reason = ask()
        assert story.startswith("Once upon a time, there was a penguin") and reason == "stop"
        assert distinct_trigrams(story) > 0.6
        assert server.metric("spec_accepted_tokens_total") > server.metric("spec_drafts_total")
        assert story.startswith(ask(temperature=0.5, max_tokens=40)[0])
        assert not story.startswith(ask(temperature=1, max_tokens=40)[0])


def test_exact_replay_equals_off_and_bounded_replay_does_not():
    params = SamplingParams(max_tokens=0, prompt_logprobs_from=80)
    scores = {}
    for mode in ("off", "exact", "bounded"):
        llm = LLM(
            decoder_replay=mode,
            kv_cache_dtype="float32",
            device="cpu",
            speculative="off",
            kv_cache_tokens=256,
        )
        scores[mode] = [x.logprob for x in llm.generate(STORY, params)[0].prompt_logprobs]
        assert (llm.engine.counters.rows_skipped_by_replay > 0) == (mode != "off")
    assert_close(scores["exact"], scores["off"])
    assert 1e-3 < max(abs(a - b) for a, b in zip(scores["bounded"], scores["off"], strict=True)) < 1
