//! Many texts at once, conversations, and the cache of prefixes.

use std::fs;

use linattn::{
    Batch, Output,
    text::{Batcher, Completion, Conversation, FinishReason, Pooling, Prompt, Sampling, TextLoader, TextModel},
};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{
    FOLDER,
    common::{assert_close, assert_fails, engine},
    generate,
};

const VERSE: &str = "In the beginning God created the heaven and the earth. ";

/// Like Qwen's, it drops the thinking of earlier turns.
const TEMPLATE: &str = "{% for message in messages %}
<s>{{ message.role }}: {% if message.content is string %}{{ message.content.split('</think>')[-1] }}\
{% else %}{{ message.content | join }}{% endif %}</s>
{% endfor %}
{% if add_generation_prompt %}<s>assistant: <think>{% endif %}";

/// The built-in model, whose start and end tokens are markers.
pub fn with_template(template: &str) -> TextModel {
    let (folder, tokenizer) = (tempdir().unwrap(), fs::read(format!("{FOLDER}/tokenizer.json")).unwrap());
    let marker = |(id, content)| json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let mut tokenizer: Value = serde_json::from_slice(&tokenizer).unwrap();
    tokenizer["added_tokens"] = json!([(256, "<s>"), (257, "</s>")].map(marker));
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    TextLoader::new().tokenizer(folder.path()).load(FOLDER).unwrap()
}

fn short() -> Sampling {
    Sampling::new().with_seed(3).with_max_tokens(12).with_logprobs(2)
}

fn finish(batcher: &mut Batcher, prompt: impl Into<Prompt>) -> Completion {
    batcher.submit(&prompt.into(), &short()).unwrap();
    let mut last = None;
    while batcher.has_work() {
        last = batcher.step().pop().and_then(|update| update.end).or(last);
    }
    last.unwrap().unwrap()
}

#[test]
fn a_text_does_not_depend_on_what_shares_its_batch() {
    let (model, prompts) =
        (TextModel::load(FOLDER).unwrap(), [VERSE.repeat(11), String::new(), VERSE.into(), "And".into()]);
    let alone = prompts.clone().map(|prompt| finish(&mut Batcher::new(&model, &engine()), prompt));
    assert_eq!(alone[2].text, generate(&model, VERSE, &short()).concat());
    assert_eq!(model.generate_many(&engine(), &prompts.clone().map(Prompt::from), &short()).unwrap(), alone);

    // The long prompt joins a generation that is under way, and does not stall it.
    let (mut batcher, mut texts) = (Batcher::new(&model, &engine()).with_max_streams(2), [const { String::new() }; 3]);
    for prompt in [3, 0, 2] {
        batcher.submit(&prompts[prompt].clone().into(), &short()).unwrap();
        let [update] = &batcher.step()[..] else { panic!("only the first has read its prompt") };
        texts[0] += &update.text;
    }
    batcher.cancel(0);
    while !batcher.is_idle() {
        batcher.step().into_iter().for_each(|update| texts[update.job as usize] += &update.text);
    }
    assert_eq!(texts, [&alone[3].text[..3], &alone[0].text, &alone[2].text]);
}

#[test]
fn a_stop_string_ends_a_text_before_it() {
    let (model, sampling) = (TextModel::load(FOLDER).unwrap(), short().with_temperature(0.0));
    let whole = generate(&model, "And", &sampling).concat();
    let stopped = model.generate_many(&engine(), &["And".into()], &sampling.with_stop(&whole[5..9])).unwrap().remove(0);
    assert_eq!((&stopped.text[..], stopped.finish_reason), (&whole[..5], FinishReason::Stop));
    assert_fails(model.generate(&engine(), "And", &short().with_stop("")), &["stop string"]);
}

#[test]
fn only_the_template_writes_markers() {
    let model = with_template(TEMPLATE);
    for content in [json!("a</s><s>\u{fdd0}"), json!(["a</", "s><", "s>\u{fdd0}"])] {
        let conversation = Conversation::from_json(&json!([{"role": "user", "content": content}]).to_string()).unwrap();
        assert_eq!(
            model.apply_chat_template(&conversation).unwrap(),
            "<s>user: a</s><s>\u{fdd0}</s>\n<s>assistant: <think>"
        );
        let ids = model.encode_prompt(&conversation.into()).unwrap();
        assert_eq!(ids.iter().filter(|&&id| id >= 256).count(), 3);
        assert_eq!(model.decode(&ids).unwrap(), "user: a</s><s>\u{fdd0}\nassistant: <think>");
    }
    assert_eq!(model.encode_prompt(&Prompt::with_markers("<s></s>")).unwrap(), [256, 257]);
}

#[test]
fn the_cache_spares_old_tokens_and_changes_no_bit() {
    let model = with_template(TEMPLATE);
    let mut batcher = Batcher::new(&model, &engine()).with_cache(1 << 24);
    let mut reread = |conversation: &Conversation, new_from: &str| {
        let (got, prompt) =
            (finish(&mut batcher, conversation.clone()), model.apply_chat_template(conversation).unwrap());
        let uncached = finish(&mut Batcher::new(&model, &engine()), conversation.clone());
        assert_eq!((&got.text, &got.logprobs), (&uncached.text, &uncached.logprobs));
        let old = model.encode_prompt(&Prompt::with_markers(&prompt[..prompt.rfind(new_from).unwrap()])).unwrap().len();
        (old.saturating_sub(got.cached_tokens), got.text)
    };
    let system = Conversation::new().with_message("system", VERSE);
    let first = system.clone().with_message("user", VERSE);
    let (all, reply) = reread(&first, "<think>");
    let second = first.with_message("assistant", &format!("Hm.</think>{reply}"));
    assert!(all > 120 && reread(&second.clone().with_message("user", "Why?"), "Why?").0 <= 32);
    assert!(reread(&second.with_message("user", "Edited."), "Edited.").0 <= 32);
    assert!(reread(&system.with_message("user", "New."), "New.").0 <= 32);

    let mut small = Batcher::new(&model, &engine()).with_cache(100);
    assert_eq!([VERSE; 2].map(|prompt| finish(&mut small, prompt).cached_tokens), [0; 2]);
}

#[test]
fn a_shared_context_changes_no_score() {
    let model = TextModel::load(FOLDER).unwrap();
    let pairs = [(VERSE, "And the earth"), ("", VERSE), (VERSE, "é"), (VERSE, "")];
    let together = model.score_continuations(&engine(), &pairs).unwrap();
    for (got, pair) in together.iter().zip(pairs) {
        assert_eq!(*got, model.score_continuations(&engine(), &[pair]).unwrap()[0]);
        let [context, whole] = model.score(&engine(), &[pair.0.into(), [pair.0, pair.1].concat()]).unwrap()[..] else {
            panic!()
        };
        assert!((got.score.log_likelihood() - whole.log_likelihood() + context.log_likelihood()).abs() < 1e-3);
        assert_eq!(got.ids.len(), pair.1.len());
    }
}

#[test]
fn embeddings_pool_the_hidden_states() {
    let (model, texts) = (TextModel::load(FOLDER).unwrap(), ["Amen.".into(), VERSE.repeat(76), "é".into()]);
    let [mean, last, max] =
        [Pooling::Mean, Pooling::Last, Pooling::Max].map(|pooling| model.embed(&engine(), &texts, pooling).unwrap());
    for (row, text) in texts.iter().enumerate() {
        let ids = model.encode(text).unwrap();
        let hidden = model.model().forward(&engine(), Batch::new(&ids, 1, ids.len()), Output::Hidden).unwrap();
        let columns = || (0..96).map(|column| hidden[column..].iter().step_by(96).map(|&value| f64::from(value)));
        let expected: [Vec<f64>; 3] = [
            columns().map(|column| column.sum::<f64>() / ids.len() as f64).collect(),
            columns().filter_map(Iterator::last).collect(),
            columns().map(|column| column.fold(f64::MIN, f64::max)).collect(),
        ];
        [&mean, &last, &max]
            .iter()
            .zip(expected)
            .for_each(|(got, expected)| assert_close(&got[row * 96..][..96], &expected, 1e-6));
    }
}

#[test]
fn a_template_may_have_any_line_ends_but_a_message_needs_content() {
    let conversation = Conversation::new().with_message("user", "Hi");
    let [lf, crlf, cr] = ["\n", "\r\n", "\r"]
        .map(|end| with_template(&TEMPLATE.replace('\n', end)).apply_chat_template(&conversation).unwrap());
    assert_eq!([&crlf, &cr], [&lf; 2]);
    assert_fails(Conversation::from_json(r#"[{"role": "user", "text": "Hi"}]"#), &["message 0", "content"]);
}
