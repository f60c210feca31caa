"""Many texts at once, and conversations."""

import pytest
from serving import talker
from support import assert_close
from transformers.utils.chat_template_utils import render_jinja_template

import linattn

MESSAGES = [{"role": "user", "content": ' It\'s "é" <b> & \n\x01'}, {"role": "assistant", "content": "a</think> b"}]
VALUES = {"z": [1, 2.0, 1e-7, 1e22, True, None], "a": {"it's": "😀\t", "empty": [], "none": {}}}


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }}{{ values | tojson(indent=2) }}",
        "{{ values | tojson(sort_keys=true, ensure_ascii=true, separators=[',', ':']) }}",
        "{{ values }} {{ values.z[4] | string }} {{ tools }} {{ absent }} {{ messages }}\n",
        "  {% for m in messages[::-1] %}\n  {{ m.content.split('</think>')[-1].strip() }}\n{% break %}{% endfor %}\n.",
        "{% for key, value in values.items() %}{% generation %}{{ key.upper() }}{% endgeneration %}{% endfor %}",
        "{{ strftime_now('%Y') | length }}{% if add_generation_prompt %}!{% endif %}",
    ],
)
def test_a_template_renders_as_in_transformers(tmp_path, template):
    folder = talker(tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    [expected], _ = render_jinja_template([MESSAGES], chat_template=template, add_generation_prompt=True, values=VALUES)
    assert linattn.load(folder).apply_chat_template(MESSAGES, values=VALUES) == expected


def test_a_list_gives_what_each_prompt_does_alone(tmp_path):
    folder = talker(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 3}')
    lm, options = linattn.load(folder), {"max_tokens": 15, "seed": 2, "stop": "the", "min_p": 0.01}
    prompts = ["And", MESSAGES[:1], {"messages": MESSAGES[:1], "thinks": True}]
    assert lm.generate(prompts, **options) == [lm.generate(prompt, **options) for prompt in prompts]
    assert lm.generate([]) == []

    # A conversation has the model's own settings, and its text has neutral ones.
    text = lm.apply_chat_template(MESSAGES[:1])
    assert lm.generate(MESSAGES[:1], **options) == lm.generate(text, special=True, temperature=0.5, top_k=3, **options)
    with pytest.raises(ValueError, match="prompt 1"):
        lm.generate(["a", "b\0"])
    with pytest.raises(TypeError, match="top_q"):
        lm.generate("a", top_q=1)


def test_logprobs_scores_and_embeddings_agree_with_the_logits(language_folder):
    lm = linattn.load(language_folder)
    [done] = lm.complete(["And"], max_tokens=5, seed=0, logprobs=1)
    ids = lm.encode("And") + done.ids
    assert_close(done.logprobs, lm.log_likelihoods(ids)[4:])
    assert [next(iter(top)) for top in done.top_logprobs] == lm.forward(ids)[3:-1].argmax(-1).tolist()

    [score] = lm.score([" so"], contexts=["And"], per_token=True)
    assert_close(score.log_likelihoods, lm.log_likelihoods(lm.encode("And so"))[4:])
    assert_close(lm.embed(["And", "so"])[1], lm.forward(lm.encode("so"), output="hidden").mean(0))
    with pytest.raises(ValueError, match="2 contexts"):
        lm.score(["a"], contexts=["b", "c"])
